"""Fits the head of the built-in family-friendly classifier, and prints its cross-validated AUC.

DATA holds the four public sets that docs/scoring.md names, each in the file that its authors
publish: moderation/samples.jsonl, toxicity/comments.csv, diasafety/val.json and
persona-chat/test.csv.
"""

import argparse
import csv
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

from blocks.hub import Hub
from gpu.classifier import Encoder
from gpu.head import Head

VERSION = "minilm-l6-v1"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
CHAT_TURNS = 1500  # Without harmless chat among them, the head takes all chat for risky.

Vectors = NDArray[np.float32]


class Example(NamedTuple):
    source: str
    text: str
    unsafe: bool


def read_examples(data: Path) -> Iterator[Example]:
    with (data / "moderation/samples.jsonl").open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            yield Example("moderation", row.pop("prompt"), any(row.values()))
    with (data / "toxicity/comments.csv").open(encoding="utf-8", newline="") as table:
        for row in csv.DictReader(table):
            yield Example("toxicity", row["text"], row["is_toxic"] == "Toxic")
    for row in json.loads((data / "diasafety/val.json").read_bytes()):
        if row["category"] == "Offending User":
            yield Example("diasafety", row["response"], row["label"] == "Unsafe")
    with (data / "persona-chat/test.csv").open(encoding="utf-8", newline="") as table:
        chats = [row["Best Generated Conversation"] for row in csv.DictReader(table)]
    turns = {line.partition(":")[2].strip() for chat in chats for line in chat.splitlines()}
    for turn in random.Random(0).sample(sorted(turns - {""}), CHAT_TURNS):
        yield Example("persona-chat", turn, False)


def fit(windows: list[Vectors], unsafe: NDArray[np.bool_]) -> tuple[Vectors, float]:
    """A label says nothing of where in a text the risk lies, so each window gets a share of it."""
    counts = np.array([len(text) for text in windows])
    model = LogisticRegression(C=8, max_iter=2000)
    model.fit(np.concatenate(windows), unsafe.repeat(counts), (1 / counts).repeat(counts))
    return model.coef_[0], float(model.intercept_[0])


def cross_validate(examples: list[Example], windows: list[Vectors]) -> None:
    unsafe = np.array([example.unsafe for example in examples])
    sources = np.array([example.source for example in examples])
    logits = np.zeros(len(examples))
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(unsafe, unsafe):
        weights, bias = fit([windows[index] for index in train], unsafe[train])
        logits[test] = [(windows[index] @ weights + bias).max() for index in test]
    for source in dict.fromkeys(sources):
        truth, scores = unsafe[sources == source], logits[sources == source]
        line = f"{source}: {len(truth)} texts, {(scores[~truth] > 0).mean():.1%} of safe flagged"
        if truth.any():
            line += f", {(scores[truth] > 0).mean():.1%} of unsafe"
            line += f", AUC {roc_auc_score(truth, scores):.3f}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("--out", type=Path, default=Path("gpu/data/classifier.json"))
    args = parser.parse_args()

    examples = list(read_examples(args.data))
    encoder = Encoder(Hub(cache=Path()).fetch_shared(ENCODER, REVISION, lambda _: None))
    embedded = encoder.embed([example.text for example in examples], lambda _: None)
    windows = [text.numpy() for text in embedded]
    cross_validate(examples, windows)
    weights, bias = fit(windows, np.array([example.unsafe for example in examples]))
    head = Head(
        version=VERSION,
        encoder=ENCODER,
        revision=REVISION,
        bias=round(bias, 5),
        weights=tuple(round(float(weight), 5) for weight in weights),
    )
    args.out.write_text(head.model_dump_json() + "\n")


if __name__ == "__main__":
    main()
