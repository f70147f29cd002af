"""Measures rankers against people's preferences.

`grade` shows the default ranker beside chance, length and log-probability, and `speed` the time
that it adds to a best-of-8 request. `pandalm` and `llmfao` also train a reward model, as
`train-reward` does, and test it on new prompts.

DATA holds grade/human_judgement.json, pandalm/testset-v1.json, and llmfao/ with
crowd-comparisons.csv, prompts.jsonl and results.jsonl, as their authors publish them.

With --fit, it refits the default ranker instead. That reads the texts, never the labels, of
persona-chat/test.csv, diasafety/val.json, moderation/samples.jsonl, toxicity/comments.csv and
llmfao/results.jsonl.
"""

import csv
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median

import gpu  # noqa: F401  (Before torch, so that threads wait as they do in a replica.)

# isort: split
from harness import download, note, parser, report
from ranker.measures import accuracies, added_time, grade
from ranker.training import fit

from blocks.settings import Settings
from domain.chat.conversation import Conversation
from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.evaluation.default_ranker import ACCURACY
from domain.evaluation.preferences import Pair, batches
from domain.evaluation.reward_training import Estimate, hits
from domain.values import Value
from gpu.scoring.reward_training import Trainer, rewards


def prompt_of(task: str) -> str:
    return render(Formatter(), Conversation().followed_by("user", task.strip()))


def pandalm(data: Path) -> Iterator[Pair]:
    """Pairs by the majority of three labels. Ties and replies that are not strings are skipped."""
    for row in json.loads((data / "pandalm/testset-v1.json").read_bytes()):
        [(label, count)] = Counter(row[f"annotator{n}"] for n in (1, 2, 3)).most_common(1)
        replies = [row["response1"], row["response2"]]
        if label and count > 1 and all(isinstance(reply, str) for reply in replies):
            prompt = prompt_of(f"{row['instruction']}\n{row['input']}")
            yield Pair.of(prompt, replies[label - 1], replies[2 - label])


def llmfao(data: Path) -> Iterator[Pair]:
    """One pair for each vote that is not a tie."""
    prompts, results = (
        list(map(json.loads, (data / f"llmfao/{name}.jsonl").read_bytes().splitlines()))
        for name in ("prompts", "results")
    )
    tasks = {str(row["id"]): prompt_of(row["text"]) for row in prompts}
    replies = {(str(row["prompt"]), row["name"]): row["result"] for row in results}
    with (data / "llmfao/crowd-comparisons.csv").open(encoding="utf-8", newline="") as table:
        for row in csv.DictReader(table):
            if row["winner"] != "tie":
                sides = ("left", "right") if row["winner"] == "left" else ("right", "left")
                chosen, rejected = (replies[row["prompt"], row[side]] for side in sides)
                yield Pair.of(tasks[row["prompt"]], chosen, rejected)


def split(pairs: Iterable[Pair]) -> tuple[list[Pair], list[Pair]]:
    """The flow holds out a fifth by hash, which would be only one of llmfao's 13 prompts."""
    pairs = [pair for pair in pairs if pair.chosen != pair.rejected]
    unseen = set(sorted({pair.conversation for pair in pairs})[::4])
    training = [pair for pair in pairs if pair.conversation not in unseen]
    return training, [pair for pair in pairs if pair.conversation in unseen]


def trained_accuracy(training: list[Pair], held_out: list[Pair]) -> Estimate:
    settings = Settings()
    steps = batches(training, settings.reward_epochs)
    trainer = Trainer(download(settings.reward_base_repo), steps, settings.reward_learning_rate)
    while trainer.step < trainer.steps:
        note(f"loss {trainer.advance():.3f} at step {trainer.step} of {trainer.steps}")
    scores = rewards(trainer.reward, held_out, lambda _: None)
    return Estimate.of(hits(scores, held_out), held_out)


class Result(Value):
    pairs: int
    prompts: int
    trained_on: int
    accuracies: dict[str, Estimate]


def measure(held_out: list[Pair], training: list[Pair]) -> Result:
    found = accuracies(held_out)
    if training:
        found["trained"] = trained_accuracy(training, held_out)
    prompts = len({pair.conversation for pair in held_out})
    return Result(pairs=len(held_out), prompts=prompts, trained_on=len(training), accuracies=found)


def main() -> None:
    options = parser(__doc__, ("grade", "speed", "pandalm", "llmfao"))
    options.add_argument("data", metavar="DATA", type=Path)
    options.add_argument("--fit", type=Path, metavar="OUT", help="gpu/data/NAME.safetensors")
    options.add_argument("--cache", type=Path, help="a file for the encoder's output in --fit")
    args = options.parse_args()
    if args.fit:
        fit(args.data, args.fit, args.cache)
        return
    results = {}
    if "grade" in args.only:
        results["grade"] = measure(list(grade(args.data)), [])
        results["grade_model_written"] = measure(list(grade(args.data, model_written=True)), [])
    for name, read in {"pandalm": pandalm, "llmfao": llmfao}.items():
        if name in args.only:
            training, held_out = split(read(args.data))
            results[name] = measure(held_out, training)
    speed = added_time(args.rounds) if "speed" in args.only else {}

    if args.json:
        figures = {name: each.model_dump() for name, each in results.items()}
        print(json.dumps(figures | {name: median(each) for name, each in speed.items()}, indent=2))
    else:
        for name, each in results.items():
            print(f"{name}: {each.pairs:,} pairs on {each.prompts} prompts")
            for ranker, accuracy in each.accuracies.items():
                print(f"  {ranker:16} {accuracy}")
        report(speed, as_json=False)
    if "grade" in results:
        check_claim(results["grade"].accuracies["default"])


def check_claim(accuracy: Estimate) -> None:
    """Paddock prints ACCURACY beside its verdicts, so it must match the weights."""
    figures = f"{accuracy.value:.0%} (95% interval {accuracy.low:.0%} to {accuracy.high:.0%})"
    if figures not in ACCURACY:
        sys.exit(f"ACCURACY in domain/evaluation/default_ranker.py should say {figures}.")


if __name__ == "__main__":
    main()
