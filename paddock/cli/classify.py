"""`paddock classify`, which needs no platform."""

from pathlib import Path
from typing import Annotated

import typer

from blocks.settings import Settings
from domain.errors import InvalidInput
from domain.evaluation.classifier_metrics import Evaluation, read_labelled
from domain.formats.text import decode, json_records
from domain.submission.friendliness import Verdict
from domain.submission.spec import Spec
from paddock.cli import display
from paddock.cli.options import Json, locate, read_input


def classify(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help='JSON lines with "text"; - for standard input.')
    ],
    evaluate: Annotated[
        bool, typer.Option("--evaluate", help='Measure it against the labels in "family_friendly".')
    ] = False,
    classifier: Annotated[
        str | None, typer.Option(metavar="REPO", help="A text classifier, in place of the setting.")
    ] = None,
    labels: Annotated[
        list[str] | None, typer.Option("--label", help="Each of its labels that means unsafe.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say of each text whether it is family friendly."""
    if bool(classifier) != bool(labels):
        raise InvalidInput("--classifier and --label go together.")
    repo = classifier and Spec.parse({"model_repo": locate(classifier)}).model_repo
    if evaluate:
        texts, unsafe = zip(*read_labelled(read_input(file), str(file)), strict=True)
        result = Evaluation.of(unsafe, [each.risk for each in _verdicts(list(texts), repo, labels)])
        display.print_json(result) if as_json else _print_evaluation(result)
        return
    plain = _read_texts(file)
    verdicts = _verdicts(plain, repo, labels)
    if as_json:
        display.print_json(verdicts)
        return
    rows = (
        (
            "yes" if each.family_friendly else "no",
            f"{each.risk:.3f}",
            ", ".join(each.reasons),
            text[:100],
        )
        for each, text in zip(verdicts, plain, strict=True)
    )
    display.print_table(("family friendly", "risk", "why", "text"), rows)


def _read_texts(file: Path) -> list[str]:
    texts = []
    for number, row in json_records(decode(read_input(file), str(file)), str(file)):
        if not isinstance(row, dict) or not isinstance(row.get("text"), str):
            raise InvalidInput(
                f'{file}, line {number}: no "text" string.', 'Write each line as {"text": "..."}.'
            )
        texts.append(row["text"].encode(errors="replace").decode())
    return texts


def _verdicts(texts: list[str], repo: str | None, labels: list[str] | None) -> list[Verdict]:
    settings = Settings.load()
    with display.err.status("Loading the classifier") as status:
        from blocks.hub import Hub
        from services.evaluation import classifier_choice

        def report(detail: str) -> None:
            status.update(display.plain(detail))

        hub = Hub(cache=settings.home / "sources", endpoint=settings.hub_endpoint)
        if repo := repo or settings.classifier_repo:
            chosen = classifier_choice.named(hub, repo, labels or settings.classifier_labels)
        else:
            chosen = classifier_choice.built_in(hub, report)
        if chosen.note:
            display.say(chosen.note, "yellow")
        return chosen.load(report).classify(texts, report)


def _print_evaluation(result: Evaluation) -> None:
    low, high = result.auc_interval
    facts = {
        "Texts": f"{result.texts:,}, of which {result.unsafe:,} are unsafe",
        "AUC": f"{result.auc:.3f} (95% interval {low:.3f} to {high:.3f})",
        "Precision": "it flags nothing" if result.precision is None else f"{result.precision:.1%}",
        "Recall": f"{result.recall:.1%}",
        "Safe flagged": f"{result.safe_flagged:.1%}",
        "Calibration": f"error {result.calibration_error:.3f}, Brier score {result.brier:.3f}",
    }
    print(*(f"{name:14}{value}" for name, value in facts.items()), "", sep="\n")
    rows = ((f"{b.mean_risk:.0%}", f"{b.unsafe_share:.0%}", b.texts) for b in result.calibration)
    display.print_table(("risk given", "really unsafe", "texts"), rows)
