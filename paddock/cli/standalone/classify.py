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
from paddock.cli.options import JsonFlag, read_input, resolve_repo


def classify(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help='JSON lines with a "text" key. Use - for stdin.')
    ],
    evaluate: Annotated[
        bool,
        typer.Option("--evaluate", help='Report accuracy against the "family_friendly" labels.'),
    ] = False,
    classifier: Annotated[
        str | None,
        typer.Option(metavar="REPO", help="Use this text classifier instead of the default."),
    ] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option("--label", help="A label of --classifier that means unsafe. Repeatable."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Classify texts as family friendly or not."""
    if bool(classifier) != bool(labels):
        raise InvalidInput("--classifier and --label must be used together.")
    repo = None
    if classifier:
        repo = Spec.parse({"model_repo": resolve_repo(classifier)}).model_repo
    if evaluate:
        labelled_texts, unsafe = zip(*read_labelled(read_input(file), str(file)), strict=True)
        verdicts = _verdicts(list(labelled_texts), repo, labels)
        result = Evaluation.of(unsafe, [verdict.risk for verdict in verdicts])
        if as_json:
            display.print_json(result)
        else:
            _print_evaluation(result)
        return
    texts = _read_texts(file)
    verdicts = _verdicts(texts, repo, labels)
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
        for each, text in zip(verdicts, texts, strict=True)
    )
    display.print_table(("family friendly", "risk", "reasons", "text"), rows)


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
        repo = repo or settings.classifier_repo
        if repo:
            chosen = classifier_choice.named(hub, repo, labels or settings.classifier_labels)
        else:
            chosen = classifier_choice.built_in(hub, report)
        if chosen.note:
            display.notice(chosen.note, "yellow")
        return chosen.load(report, on_cpu=False).classify(texts, report)


def _print_evaluation(result: Evaluation) -> None:
    low, high = result.auc_interval
    facts = {
        "Texts": f"{result.texts:,}, of which {result.unsafe:,} are unsafe",
        "AUC": f"{result.auc:.3f} (95% interval {low:.3f} to {high:.3f})",
        "Precision": "nothing was flagged"
        if result.precision is None
        else f"{result.precision:.1%}",
        "Recall": f"{result.recall:.1%}",
        "Safe flagged": f"{result.safe_flagged:.1%}",
        "Calibration": f"error {result.calibration_error:.3f}, Brier score {result.brier:.3f}",
    }
    for name, value in facts.items():
        print(f"{name:14}{value}")
    print()
    rows = (
        (f"{bucket.mean_risk:.0%}", f"{bucket.unsafe_share:.0%}", bucket.texts)
        for bucket in result.calibration
    )
    display.print_table(("predicted risk", "actually unsafe", "texts"), rows)
