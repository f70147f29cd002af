"""`paddock quantize`, which needs no platform. Its heavy imports wait until it runs."""

import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from blocks.settings import Settings
from domain.deployment.artifact import MANIFEST
from domain.deployment.source import Access
from domain.errors import Conflict
from domain.submission.plan import Part
from domain.submission.spec import Spec
from paddock.cli import display
from paddock.cli.options import MODEL_HELP, Json, locate


class ProfileChoice(StrEnum):
    s0 = "s0"
    q4 = "q4"
    none = "none"


def quantize(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=MODEL_HELP)],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    profile: Annotated[ProfileChoice, typer.Option()] = ProfileChoice.s0,
    gate: Annotated[bool, typer.Option(help="Measure fidelity, and fail past the limit.")] = True,
    base_repo: Annotated[
        str | None, typer.Option("--base", help="In place of an adapter's own base.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Quantize a model into a folder that vLLM and transformers load."""
    settings, access = Settings.load(), Access(admin=True)
    spec = Spec.parse({"model_repo": locate(source), "base_repo": base_repo and locate(base_repo)})
    out = out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Conflict(f"{out} exists and is not an empty folder.", "Name a new one.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        display.err.status("Inspecting") as status,
        tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch,
    ):
        from blocks.hub import Hub
        from services.submissions import build, planning, sources

        def report(detail: str) -> None:
            status.update(display.plain(detail))

        hub = Hub(cache=Path(scratch), endpoint=settings.hub_endpoint)
        pinned = hub.resolve(spec.model_repo, spec.revision, access)
        base = sources.resolve_base(hub, pinned, spec, access)
        facts = planning.examine(pinned, sources.prepare_layout(hub, pinned, base, access), "model")
        part = Part(source=pinned, facts=facts, quantization=profile.value, base=base)
        workshop = Path(scratch) / "artifact"
        manifest = build.convert(hub, part, access, workshop, lambda _: None, report)
        if gate and profile is not ProfileChoice.none:
            manifest = build.gate(hub, part, access, workshop, manifest, report)
        if manifest.fidelity:
            manifest.fidelity.check(profile, settings.kl_limit(profile))
        (workshop / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
        workshop.replace(out)

    if manifest.unquantized_layers:
        display.say(manifest.unquantized_warning, "yellow")
    if as_json:
        display.print_json(manifest)
    else:
        print(f"Wrote {sum(manifest.files.values()) / 1e6:,.0f} MB to {out}")
        print(f"Fidelity: {manifest.fidelity or 'not measured'}")
