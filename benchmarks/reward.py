"""Trains a reward model on public preferences, as `train-reward` does, and tests it on new prompts.

DATA holds pandalm/testset-v1.json, and llmfao/ with crowd-comparisons.csv, prompts.jsonl and
results.jsonl, as their authors publish them.
"""

import csv
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from harness import download, note, parser

from blocks.settings import Settings
from domain.chat.conversation import Conversation
from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.evaluation.preferences import Pair, batches
from domain.evaluation.reward_training import Report
from domain.submission.record_rules import BUILT_IN_RANKER
from gpu.scoring.reward_training import Trainer, likelihoods, rewards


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


def measure(pairs: list[Pair]) -> Report:
    settings = Settings()
    pairs = [pair for pair in pairs if pair.chosen != pair.rejected]
    # The flow holds out a fifth by hash, which would be only one of llmfao's 13 prompts.
    unseen = set(sorted({pair.conversation for pair in pairs})[::4])
    held_out = [pair for pair in pairs if pair.conversation in unseen]
    training = [pair for pair in pairs if pair.conversation not in unseen]
    steps = batches(training, settings.reward_epochs)
    trainer = Trainer(download(settings.reward_base_repo), steps, settings.reward_learning_rate)
    while trainer.step < trainer.steps:
        note(f"loss {trainer.advance():.3f} at step {trainer.step} of {trainer.steps}")
    trained = rewards(trainer.reward, held_out, lambda _: None)
    default = likelihoods(download(settings.reward_baseline_repo), held_out, lambda _: None)
    return Report.of(len(training), held_out, trained, default, BUILT_IN_RANKER)


def main() -> None:
    sets = {"pandalm": pandalm, "llmfao": llmfao}
    options = parser(__doc__, list(sets))
    options.add_argument("data", metavar="DATA", type=Path)
    args = options.parse_args()
    reports = {name: measure(list(sets[name](args.data))) for name in args.only}
    if args.json:
        print(json.dumps({name: each.model_dump() for name, each in reports.items()}, indent=2))
        return
    for name, each in reports.items():
        print(f"{name}: {each.trained_on} votes to train on")
        print(f"  {each.held_out} held out, on {each.held_out_conversations} prompts")
        for ranker in ("trained", "default", "longer", "gain"):
            print(f"  {ranker:8} {getattr(each, ranker)}")


if __name__ == "__main__":
    main()
