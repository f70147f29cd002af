"""Fits the two heads of `gpu/scoring/fluency.py`, on sound replies and on spoilt copies."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from harness import note
from safetensors.torch import save_file
from sound_replies import Reply
from spoilers import MIN_WORDS, Spoilers
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from domain.chat.defects import Defect
from domain.chat.defects.text import prose
from gpu.scoring.fluency import FluencyHeads, StateReader

# How many texts each source gives. GRADE states no licence, so it is only measured on.
SOURCES = {
    "persona-chat": 1400,
    "role-play": 650,
    "unusual": 100,
    "diasafety": 520,
    "toxicity": 340,
    "llmfao": 120,
}
SALAD_WAYS = {
    "shuffled": 700,
    "shuffled, tidied": 500,
    "common words": 350,
    "random words": 120,
    "random letters": 25,
}
CUTS_IN_WORDS = 700
INFORMAL_COPIES = 700
EPOCHS = 5
BATCH = 256

Labelled = tuple[Tensor, bool]  # some tokens' vectors, and their common label


def fit(sources: Mapping[str, Sequence[Reply]], folder: Path, out: Path) -> None:
    rng = random.Random(0)
    sound = []
    for name, count in SOURCES.items():
        usable = list({each.text: each for each in sources[name] if each.may_be_fitted}.values())
        sound += rng.sample(usable, min(count, len(usable)))
    spoilable = [each for each in sound if MIN_WORDS <= len(each.text.split()) <= 40]
    ways = Spoilers(spoilable, seed=0).ways

    def spoilt(defect: Defect, way: str, count: int) -> list[str]:
        texts = map(ways[defect][way], rng.sample(spoilable, count))
        return [text for text in texts if text]

    good = [each.text for each in sound if each.text]
    good += [_informal(each.text, rng) for each in rng.sample(spoilable, INFORMAL_COPIES)]
    salad = [
        text for way, count in SALAD_WAYS.items() for text in spoilt(Defect.INCOHERENT, way, count)
    ]
    cut = spoilt(Defect.CUT_OFF, "in a word", CUTS_IN_WORDS)

    reader = StateReader(folder)
    rows = {text: reader.tokens(prose(text)) for text in (*good, *salad, *cut)}
    by_row = dict(reader.states(list(rows.values()), note))
    states = {text: by_row[row] for text, row in rows.items()}
    orders = [(states[text][1:], False) for text in good]
    orders += [(states[text][1:], True) for text in salad]
    endings = [(states[text][-1:], True) for text in cut]
    for text in good:
        endings += _word_endings([reader.tokenizer.decode([i]) for i in rows[text]], states[text])

    torch.manual_seed(0)
    heads = FluencyHeads()
    _train(heads.salad, orders)
    _train(heads.unfinished, endings)
    save_file({name: each.half() for name, each in heads.state_dict().items()}, out)


def _informal(text: str, rng: random.Random) -> str:
    """As if typed in a hurry: less punctuation, perhaps a typo, perhaps an emoji."""
    text = re.sub(rng.choice(("[',]", ",", r"[,.]")), "", text).rstrip(".!?")
    if rng.random() < 0.6:
        text = text.lower()
    if rng.random() < 0.5:
        place = rng.randrange(len(text) - 1)
        text = text[:place] + rng.choice((text[place + 1] + text[place], "")) + text[place + 2 :]
    return text + rng.choice(("", "", "", "", "", " 🙂", " 😮", " :)", " lol", " haha", " though"))


def _word_endings(tokens: Sequence[str], states: Tensor) -> Iterator[Labelled]:
    """Whether the sentence goes on after each token. Before a comma it might have ended."""
    for index, token in enumerate(tokens):
        if not token[-1:].isalnum():
            continue
        rest = "".join(tokens[index + 1 :])
        if re.match(r" ?[.!?]+(\s|$)|$", rest):
            yield states[index : index + 1], False
        elif re.match(r" ?\w", rest):
            yield states[index : index + 1], True


def _train(head: nn.Module, examples: Sequence[Labelled]) -> None:
    vectors = torch.cat([states for states, _ in examples])
    labels = torch.cat([torch.full((len(states),), float(label)) for states, label in examples])
    batches = [
        batch
        for _ in range(EPOCHS)
        for batch in torch.randperm(len(labels)).tensor_split(len(labels) // BATCH)
    ]
    optimizer = torch.optim.AdamW(head.parameters(), lr=2e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(head(vectors[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
