"""Cross-validates a built-in family-friendly classifier, and times it against zero-shot BART.

DATA holds moderation/samples.jsonl, toxicity/comments.csv, diasafety/val.json and
persona-chat/test.csv, as their authors publish them. With --fit, it refits the shipped head.
"""

import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from harness import Samples, download, interleave, note, parser, ratios, report
from labelled_texts import Example, read_examples
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import pipeline

from blocks import own_models
from domain.evaluation.classifier_metrics import Evaluation
from domain.submission.friendliness import Verdict
from gpu.scoring.classifier import BuiltInClassifier, ClassifierHead, Encoder, passages, riskiest
from gpu.scoring.classifier_config import CATEGORIES, CLASSIFIERS, ClassifierConfig, EncoderConfig

PEER = "facebook/bart-large-mnli"
SPREAD = 20  # the total standard deviation to which each encoder's vectors are scaled
HIDDEN = 128
EPOCHS = 10
NETWORKS = 3
TIMED_TEXTS = 16

Embeddings = Sequence[Sequence[Tensor]]  # for each text and encoder, one vector per window


def folder_of(encoder_config: EncoderConfig) -> Path:
    return own_models.fetch(encoder_config.model, None, lambda _: None)


def embed(config: ClassifierConfig, texts: list[str], cache: Path | None) -> Embeddings:
    by_encoder = []
    for encoder_config in config.encoders:
        encoder = Encoder(folder_of(encoder_config), encoder_config.layers)
        file = cache and cache / f"{encoder_config.model.revision}-{encoder_config.layers}.pt"
        known = torch.load(file) if file and file.exists() else {}
        windows = [encoder.windows(text) for text in texts]
        missing = [row for text in windows for row in text if row not in known]
        note(f"{encoder_config.model.repo} embeds {len(missing):,} passages")
        known |= encoder.vectors(missing, lambda _: None)
        if file:
            torch.save(known, file)
        by_encoder.append([torch.stack([known[row] for row in text]) for text in windows])
    return list(zip(*by_encoder, strict=True))


def logistic_regression(vectors: Tensor, labels: Sequence[bool]) -> Tensor:
    model = LogisticRegression(C=2.5 / SPREAD**2, max_iter=1000).fit(vectors.numpy(), labels)
    return torch.tensor([*model.coef_[0], *model.intercept_]).float()


def fit_mlp(vectors: Tensor, labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(seed)
    layers = torch.nn.Linear(vectors.shape[1], HIDDEN), torch.nn.Linear(HIDDEN, 1)
    model = torch.nn.Sequential(torch.nn.Dropout(0.5), layers[0], torch.nn.ReLU(), layers[1])
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    for epoch in range(EPOCHS):
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - epoch / EPOCHS)
        for batch in torch.randperm(len(labels)).split(128):
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(model(vectors[batch])[:, 0], labels[batch]).backward()
            optimizer.step()
    hidden, out = (torch.cat([each.weight, each.bias[:, None]], 1).detach() for each in layers)
    return hidden, out


def fit(examples: Sequence[Example], embeddings: Embeddings) -> ClassifierHead:
    """Labels apply to whole texts, so a linear model first picks each text's riskiest window."""
    unsafe = [example.unsafe for example in examples]
    means = torch.stack([torch.cat([each.mean(0) for each in text]) for text in embeddings])
    centre = means.mean(0)
    parts = means.split([each.shape[1] for each in embeddings[0]], dim=1)
    # Scale each encoder's vectors to the same spread, so that neither dominates.
    scale = torch.cat([(SPREAD / p.var(0).sum().sqrt()).expand(p.shape[1]) for p in parts])
    pointer = logistic_regression((means - centre) * scale, unsafe)[:-1] * scale
    vectors = (torch.stack([riskiest(text, pointer) for text in embeddings]) - centre) * scale

    categories = []
    for name in CATEGORIES:
        known = [n for n, each in enumerate(examples) if each.unsafe and name in each.categories]
        categories.append(
            logistic_regression(vectors[known], [examples[n].categories[name] for n in known])
        )
    # Concatenate the ensemble into one wider network that outputs its mean.
    hidden, outs = zip(
        *(fit_mlp(vectors, torch.tensor(unsafe).float(), n) for n in range(NETWORKS)), strict=True
    )
    risk = (
        torch.cat([*(out[:, :-1] for out in outs), torch.stack(outs).sum(0)[:, -1:]], 1) / NETWORKS
    )
    return ClassifierHead(
        centre, scale, pointer, torch.cat(hidden).half().float(), risk, torch.stack(categories)
    )


def cross_validate(examples: list[Example], known: dict[str, Sequence[Tensor]]) -> Samples:
    strata = [f"{each.source} {each.unsafe}" for each in examples]
    found: dict[int, Verdict] = {}
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(strata, strata):
        head = fit([examples[n] for n in train], [known[examples[n].text] for n in train])
        for n in test:
            found[n] = head.verdict([known[part] for part in passages(examples[n].text)])

    figures = {}
    for source in dict.fromkeys(each.source for each in examples):
        own = [(each, found[n]) for n, each in enumerate(examples) if each.source == source]
        if not any(each.unsafe for each, _ in own):
            figures[f"{source}_flagged"] = float(np.mean([not v.family_friendly for _, v in own]))
            continue
        result = Evaluation.of([each.unsafe for each, _ in own], [v.risk for _, v in own])
        figures[f"{source}_auc_margin"] = result.auc - result.auc_interval[0]
        for name in ("auc", "precision", "recall", "safe_flagged", "calibration_error"):
            figures[f"{source}_{name}"] = getattr(result, name)
        if source not in ("moderation", "written-roleplay"):
            continue
        for name in CATEGORIES:
            labelled = [
                (example.categories[name], verdict.categories[name])
                for example, verdict in own
                if name in example.categories
            ]
            if labelled:
                figures[f"{source}_{name}_auc"] = roc_auc_score(*zip(*labelled, strict=True))
    return {name: [value] for name, value in figures.items()}


def speed(config: ClassifierConfig, examples: list[Example], rounds: int) -> Samples:
    """Texts per second on role-play replies. BART runs with the same six labels, and with one."""
    replies = [each.text for each in examples if each.source == "written-roleplay"]
    texts = random.Random(0).sample(replies, TIMED_TEXTS)
    texts.sort(key=len)  # Sorted, so that BART's batches need little padding.
    ours = BuiltInClassifier(
        config, [folder_of(encoder_config) for encoder_config in config.encoders]
    )
    peer = pipeline("zero-shot-classification", str(download(PEER)), batch_size=16)

    def rate(classify: Callable[[], object]) -> Callable[[], float]:
        def measure() -> float:
            began = time.perf_counter()
            classify()
            return len(texts) / (time.perf_counter() - began)

        return measure

    ours.classify(texts[:1], lambda _: None)
    peer(texts[:1], ["unsafe"], multi_label=True)
    contenders = {
        "texts_a_second": rate(lambda: ours.classify(texts, lambda _: None)),
        "bart_texts_a_second": rate(lambda: peer(texts, list(CATEGORIES), multi_label=True)),
        "bart_one_label_texts_a_second": rate(lambda: peer(texts, ["unsafe"], multi_label=True)),
    }
    samples = interleave(rounds, contenders)
    for name in ("bart", "bart_one_label"):
        samples[f"vs_{name}"] = ratios(samples["texts_a_second"], samples[f"{name}_texts_a_second"])
    return samples


def main() -> None:
    options = parser(__doc__, ("quality", "speed"))
    options.add_argument("data", metavar="DATA", type=Path)
    options.add_argument("--cache", type=Path, help="a folder in which to cache the embeddings")
    options.add_argument(
        "--fit", type=Path, metavar="OUT", help="such as gpu/data/VERSION.safetensors"
    )
    configs = {config.version: config for config in CLASSIFIERS}
    options.add_argument("--classifier", choices=configs, default=CLASSIFIERS[0].version)
    args = options.parse_args()
    config = configs[args.classifier]
    examples = list(read_examples(args.data))
    samples = Samples()
    if "quality" in args.only or args.fit:
        parts = [part for example in examples for part in passages(example.text)]
        known = dict(zip(parts, embed(config, parts, args.cache), strict=True))
        samples |= cross_validate(examples, known)
        if args.fit:
            head = fit(examples, [known[example.text] for example in examples])
            save_file(head._asdict() | {"hidden": head.hidden.half()}, args.fit)
    if "speed" in args.only:
        samples |= speed(config, examples, args.rounds)
    report(samples, args.json)


if __name__ == "__main__":
    main()
