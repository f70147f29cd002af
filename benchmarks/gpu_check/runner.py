"""Takes each case from a synthetic checkpoint to its figures."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from domain.deployment.artifact import MANIFEST, Manifest, ModelFacts
from domain.deployment.resources import Quantization
from domain.errors import PaddockError, explain
from services.context import Context

from .limits import Deadline, Skipped, check_card_holds, place
from .results import Case
from .serving import serve
from .shapes import write_description, write_weights

PADDOCK = Path(sys.executable).with_name("paddock")


@dataclass(frozen=True)
class Runner:
    context: Context
    scratch: Sequence[Path]
    deadline: Deadline
    card_bytes: float

    def say(self, text: object) -> None:
        print(f"[{self.deadline.elapsed:4.0f} s] {text}", file=sys.stderr, flush=True)

    def run(self, cases: Sequence[Case]) -> None:
        """The engines share an artifact. Only one source and one artifact exist at a time."""
        for _, group in groupby(cases, lambda case: (case.shape, case.quantization)):
            sharing = list(group)
            with self._recording(sharing), ExitStack() as files:
                artifact = self._build(sharing, files)
                for case in sharing:
                    with self._recording([case]):
                        self._serve(case, artifact)

    def _build(self, cases: Sequence[Case], files: ExitStack) -> Path:
        """The source is deleted before serving, since it may be held in memory."""
        shape = cases[0].shape
        quantization = cases[0].quantization
        self.deadline.check()
        with _folder_in(self.scratch[0]) as description:
            facts = write_description(shape, description)
            source_home, artifact_home = self._place(facts, quantization)
            artifact = files.enter_context(_folder_in(artifact_home)) / "artifact"
            with _folder_in(source_home) as source:
                self.say(f"{shape}: writing {facts.num_parameters:,} random weights to {source}")
                shutil.copytree(description, source, dirs_exist_ok=True)
                write_weights(source, self.deadline.check)
                self.say(f"{shape}: quantizing to {quantization}")
                seconds = self._quantize(source, artifact, quantization)
        fidelity = Manifest.read((artifact / MANIFEST).read_bytes()).fidelity
        self.say(f"{shape}: quantized in {seconds:.0f} s; fidelity: {fidelity or 'no gate'}")
        for case in cases:
            case.quantize_seconds = seconds
        return artifact

    def _place(self, facts: ModelFacts, quantization: Quantization) -> list[Path]:
        check_card_holds(facts, quantization, self.card_bytes)
        return place([facts.weight_bytes("none"), facts.weight_bytes(quantization)], self.scratch)

    def _quantize(self, source: Path, artifact: Path, quantization: Quantization) -> float:
        """In a process of its own, as on a platform, so that its GPU memory is freed after it."""
        command = [str(PADDOCK), "quantize", str(source), str(artifact), "--profile", quantization]
        began = time.monotonic()
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=self.deadline.left
            )
        except subprocess.TimeoutExpired:
            raise self.deadline.passed() from None
        if done.returncode:
            cause = " ".join(done.stderr.split()) or "It may have run out of memory."
            raise PaddockError(f"`paddock quantize` exited with code {done.returncode}. {cause}")
        return time.monotonic() - began

    def _serve(self, case: Case, artifact: Path) -> None:
        serve(case, artifact, self.context, self.deadline, lambda t: self.say(f"{case.name}: {t}"))
        case.finish()
        self.say(case)

    @contextmanager
    def _recording(self, cases: Sequence[Case]) -> Iterator[None]:
        """What goes wrong ends these cases only."""
        try:
            yield
        except (Skipped, PaddockError, OSError) as error:
            for case in cases:
                case.outcome = "skipped" if isinstance(error, Skipped) else "failed"
                case.note = str(error if isinstance(error, Skipped) else explain(error))
                self.say(case)


@contextmanager
def _folder_in(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)
