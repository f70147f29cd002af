"""Measures the defect detectors on sound replies, on spoilt ones and on sampled ones.

DATA holds persona-chat/test.csv, grade/human_judgement.json, diasafety/val.json,
toxicity/comments.csv and llmfao/results.jsonl, as their authors publish them. Half of each source
but GRADE may be fitted, and only the rest is measured. With --fit, it refits the shipped heads.
"""

import random
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from fluency_fit import SOURCES, fit
from harness import Samples, note, parser, report
from sound_replies import Reply, read_sound_replies
from spoilers import MIN_WORDS, Spoilers
from transformers import AutoModelForCausalLM, AutoTokenizer

from blocks import own_models
from blocks.settings import Settings
from domain.chat.defects import Defect
from domain.evaluation.probes import probes
from services.evaluation.diagnosis import LANGUAGE_MODEL, Diagnoser

CHAT = ("persona-chat", "role-play", "grade", "diasafety", "toxicity")  # the sources to spoil
TEMPERATURES = (0.7, 1.0, 1.5, 2.5)
SAMPLED_REPLIES = 50
SAMPLED_TOKENS = 40

Found = list[tuple[Defect, ...]]


class Benchmark:
    def __init__(self, sources: Mapping[str, Sequence[Reply]], max_sound: int) -> None:
        self._random = random.Random(1)
        self._diagnoser = Diagnoser(Settings(check_coherence=True), note)
        self._sound = {}
        for name, replies in sources.items():
            unseen = [each for each in replies if name not in SOURCES or not each.may_be_fitted]
            count = max_sound // 20 if name == "llmfao" else max_sound  # Its texts are long.
            self._sound[name] = self._random.sample(unseen, min(count, len(unseen)))
        self._diagnose(self._sound["grade"][:1])  # This loads the model, outside the timing.

    def spoilt(self, per_way: int) -> dict[str, float]:
        """The share of each source that is flagged, and each defect's precision and recall."""
        figures: dict[str, float] = {}
        in_sound: Found = []
        for name, replies in self._sound.items():
            began = time.process_time()
            found = self._diagnose(replies)
            figures[f"{name}: replies a CPU-second"] = len(found) / (time.process_time() - began)
            figures |= _flagged(name, found)
            if name in CHAT:
                in_sound += found

        pool = self._spoilable()
        for defect, ways in Spoilers(pool, seed=1).ways.items():
            caught = []
            for name, way in ways.items():
                spoilt = [
                    Reply(each.conversation, text)
                    for each in self._random.sample(pool, len(pool))
                    if (text := way(each)) is not None
                ]
                hits = [defect in each for each in self._diagnose(spoilt[:per_way])]
                figures[f"{defect}: recall, {name}"] = sum(hits) / len(hits)
                caught += hits
            false_alarms = sum(defect in each for each in in_sound)
            figures[f"{defect}: spoilt"] = len(caught)
            figures[f"{defect}: recall"] = sum(caught) / len(caught)
            figures[f"{defect}: precision"] = sum(caught) / (sum(caught) + false_alarms)
        return figures

    def sampled(self, folder: Path) -> dict[str, float]:
        """The share of a real model's replies that are called incoherent, by temperature."""
        tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        chats = [probe.conversation for probe in probes()[:SAMPLED_REPLIES]]
        prompts: Any = tokenizer.apply_chat_template(
            [[{"role": "user", "content": chat.chat_history[-1].message}] for chat in chats],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        figures = {}
        for temperature in TEMPERATURES:
            torch.manual_seed(0)
            ids = model.generate(
                **prompts,
                do_sample=True,
                temperature=temperature,
                top_k=0,
                max_new_tokens=SAMPLED_TOKENS,
            )
            new = ids[:, prompts["input_ids"].shape[1] :]
            texts = tokenizer.batch_decode(new, skip_special_tokens=True)
            found = self._diagnose(list(map(Reply, chats, texts)))
            incoherent = sum(Defect.INCOHERENT in each for each in found)
            figures[f"temperature {temperature}: incoherent"] = incoherent / len(found)
        return figures

    def _spoilable(self) -> list[Reply]:
        """Equally many replies from each source of chat."""
        long_enough = [
            [each for each in self._sound[name] if len(each.text.split()) >= MIN_WORDS]
            for name in CHAT
        ]
        return [reply for row in zip(*long_enough, strict=False) for reply in row]

    def _diagnose(self, replies: Sequence[Reply]) -> Found:
        note(f"Diagnosing {len(replies)} replies")
        return self._diagnoser.defects([(*each, None) for each in replies], lambda _: None)


def _flagged(source: str, found: Found) -> dict[str, float]:
    figures = {
        f"{source}: replies": len(found),
        f"{source}: flagged": sum(map(bool, found)) / len(found),
    }
    for defect in Defect:
        if count := sum(defect in each for each in found):
            figures[f"{source}: {defect}"] = count / len(found)
    return figures


def main() -> None:
    options = parser(__doc__, ("spoilt", "sampled"))
    options.add_argument("data", metavar="DATA", type=Path)
    options.add_argument("--sound", type=int, default=2000, help="most replies from one source")
    options.add_argument("--spoilt", type=int, default=100, help="replies spoilt in each way")
    options.add_argument("--fit", type=Path, metavar="OUT", help="gpu/data/fluency.safetensors")
    args = options.parse_args()
    sources = read_sound_replies(args.data)
    folder = own_models.fetch(LANGUAGE_MODEL, None, note)
    if args.fit:
        fit(sources, folder, args.fit)
    benchmark = Benchmark(sources, args.sound)
    figures: dict[str, float] = {}
    if "spoilt" in args.only:
        figures |= benchmark.spoilt(args.spoilt)
    if "sampled" in args.only:
        figures |= benchmark.sampled(folder)
    samples: Samples = {name: [value] for name, value in figures.items()}
    report(samples, args.json)


if __name__ == "__main__":
    main()
