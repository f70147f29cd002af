"""Runs the statistics of `paddock review` on LLMFAO: crowd against crowd, and GPT-4 against crowd.

DATA holds llmfao/ with crowd-comparisons.csv and gpt4-crowd-comparisons.csv, as Dmitry Ustalov
publishes them. It also draws small reviews from those pairs, to check the intervals' coverage.
"""

import csv
import json
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from harness import parser

from domain.review.agreement import VotedPair, between_people, with_judge
from domain.review.results import Agreement
from domain.review.review import Choice

CHOICES: dict[str, Choice] = {"left": "a", "right": "b", "tie": "tie"}
MEASURES = {"crowd against crowd": between_people, "GPT-4 against crowd": with_judge}
FIGURES = ("raw", "without_ties", "chance_corrected")
REVIEW_SIZES = (20, 50, 200)  # pairs
VOTES_PER_PAIR = 3
DRAWS = 1000


def read_rows(file: Path) -> list[dict[str, str]]:
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def llmfao(data: Path) -> list[VotedPair]:
    """A prompt counts as a conversation."""
    verdicts = {
        row["id"]: CHOICES[row["winner"]]
        for row in read_rows(data / "llmfao/gpt4-crowd-comparisons.csv")
    }
    votes: dict[tuple[str, str], list[Choice]] = defaultdict(list)
    for row in read_rows(data / "llmfao/crowd-comparisons.csv"):
        votes[row["id"], row["prompt"]].append(CHOICES[row["winner"]])
    return [
        VotedPair(prompt, people, verdicts.get(pair)) for (pair, prompt), people in votes.items()
    ]


def small_reviews(
    measure: Callable[[Sequence[VotedPair]], Agreement], pairs: Sequence[VotedPair], size: int
) -> dict[str, float]:
    """How often a small review's chance-corrected interval holds the figure for all pairs."""
    rng = random.Random(0)
    population = [
        each._replace(people=rng.sample(each.people, VOTES_PER_PAIR))
        for each in pairs
        if len(each.people) >= VOTES_PER_PAIR
    ]
    truth = measure(population).chance_corrected
    assert truth is not None
    intervals = []
    for _ in range(DRAWS):
        # The pairs are drawn independently, so each is its own conversation.
        drawn = enumerate(rng.choices(population, k=size))
        review = [pair._replace(conversation=str(number)) for number, pair in drawn]
        if interval := measure(review).chance_corrected:
            intervals.append(interval)
    return {
        "coverage": fmean(each.low <= truth.value <= each.high for each in intervals),
        "half_width": fmean((each.high - each.low) / 2 for each in intervals),
    }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("data", metavar="DATA", type=Path)
    args = options.parse_args()
    pairs = llmfao(args.data)
    report = {}
    for name, measure in MEASURES.items():
        agreement = measure(pairs)
        reviews = {size: small_reviews(measure, pairs, size) for size in REVIEW_SIZES}
        report[name] = agreement.model_dump() | {"small_reviews": reviews}
        if args.json:
            continue
        print(f"{name}: {agreement.pairs:,} pairs on {agreement.conversations} prompts")
        for figure in FIGURES:
            print(f"  {figure:17} {agreement.describe(figure)}")
        for size, found in reviews.items():
            print(f"  {size} pairs: ±{found['half_width']:.2f}, coverage {found['coverage']:.1%}")
    if args.json:
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
