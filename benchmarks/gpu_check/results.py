"""What the check found, and how it is printed."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from domain.deployment.latency import REFERENCE_LATENCY, Level, throughput_at
from domain.deployment.resources import EngineName, Quantization

Outcome = Literal["passed", "skipped", "failed"]

ORIGINAL = "Chaiverse reports throughput_3p7s 0.86 for the 24B shape on one L40S, with its ranker."


@dataclass
class CudaTests:
    outcome: Outcome
    note: str
    passed: int = 0
    failed: int = 0
    skipped: int = 0

    def __str__(self) -> str:
        counts = f"{self.passed} passed, {self.failed} failed, {self.skipped} skipped"
        return f"CUDA tests: {counts}. {self.note}".strip()


@dataclass
class Case:
    """Filled in step by step, so that a case that is cut short keeps what it has."""

    shape: str
    quantization: Quantization
    engine: EngineName
    outcome: Outcome = "skipped"
    note: str = "The check was stopped."
    quantize_seconds: float | None = None
    start_seconds: float | None = None
    seconds_to_deployed: float | None = None
    input_tokens: int | None = None
    levels: list[Level] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.shape} {self.quantization} on {self.engine}"

    @property
    def throughput_3p7s(self) -> float | None:
        return throughput_at(self.levels, REFERENCE_LATENCY)

    def finish(self) -> None:
        self.outcome = "passed"
        self.note = ""
        if self.throughput_3p7s is None:
            side = "above" if self.levels[0].latency_mean > REFERENCE_LATENCY else "below"
            self.note = f"Latency was {side} {REFERENCE_LATENCY} s at every concurrency tried."

    def columns(self) -> dict[str, str]:
        peak = max((level.throughput for level in self.levels), default=None)
        alone = self.levels[0].latency_mean if self.levels else None
        return {
            "Case": self.name,
            "Quantize, s": _number(self.quantize_seconds, 0),
            "Start, s": _number(self.start_seconds, 0),
            "To deployed, s": _number(self.seconds_to_deployed, 0),
            "Latency at 1, s": _number(alone, 2),
            "throughput_3p7s": _number(self.throughput_3p7s, 2),
            "Peak requests/s": _number(peak, 2),
        }

    def __str__(self) -> str:
        parts = [f"{self.name} {self.outcome}."]
        if self.seconds_to_deployed:
            parts.append(f"Deployed in {self.seconds_to_deployed:.0f} s.")
        if self.throughput_3p7s:
            parts.append(f"throughput_3p7s is {self.throughput_3p7s:.2f}.")
        return " ".join([*parts, self.note]).strip()


@dataclass
class Results:
    hardware: str
    cases: list[Case]
    cuda_tests: CudaTests | None = None

    @property
    def succeeded(self) -> bool:
        """Nothing failed, and something was measured."""
        outcomes = [each.outcome for each in (self.cuda_tests, *self.cases) if each]
        return "failed" not in outcomes and any(case.levels for case in self.cases)

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        for case, written in zip(self.cases, fields["cases"], strict=True):
            written["levels"] = [level.model_dump() for level in case.levels]
            written["throughput_3p7s"] = case.throughput_3p7s
        return fields

    def __str__(self) -> str:
        header = list(self.cases[0].columns())
        rows = [header, *(list(case.columns().values()) for case in self.cases)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        table = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
        notes = [f"{case.name} {case.outcome}. {case.note}" for case in self.cases if case.note]
        tests = self.cuda_tests or "CUDA tests: not run."
        return "\n".join([self.hardware, str(tests), "", *table, "", *notes, ORIGINAL])


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"
