"""`paddock prompt`, which needs no platform and downloads no weights."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from blocks.settings import Settings
from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.truncation import Truncation
from domain.deployment.source import Access
from domain.submission.plan import Part
from domain.submission.spec import Spec
from domain.values import Value, omitted
from paddock.cli import display
from paddock.cli.options import MODEL_HELP, JsonFlag, SpecOption, load_conversations, spec_fields

EXAMPLE = (
    Conversation(bot_name="Maren", memory="Maren keeps a lighthouse.", prompt="A stormy night.")
    .followed_by("Maren", "Come in out of the rain.")
    .followed_by("user", "Is the lamp lit?")
)


class ShownPrompt(Value):
    prompt: str
    tokens: int
    truncated: Truncation
    reply_start: str = omitted("")


def prompt(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    spec: SpecOption = None,
    conversations: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Conversations or cards. By default, a short example."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the exact prompt that a model gets for each conversation."""
    parsed = Spec.parse(spec_fields(spec, model))
    chats = load_conversations(conversations) if conversations else [EXAMPLE]
    for warning in parsed.warnings():
        display.notice(warning, "yellow")
    with display.err.status("Reading the tokenizer"):
        prompts = _prompts(parsed, chats)

    if as_json:
        display.print_json(prompts)
        return
    for number, shown in enumerate(prompts, start=1):
        display.notice(f"Prompt {number} of {len(prompts)}: {shown.tokens:,} tokens", "bold")
        display.print_text(shown.prompt)
        if shown.reply_start:
            display.notice(f"Paddock starts the reply with {shown.reply_start!r}.", "dim")
        if shown.truncated:
            display.notice(shown.truncated.warning, "yellow")


def _prompts(spec: Spec, chats: list[Conversation]) -> list[ShownPrompt]:
    from blocks.hub import Hub
    from gpu.model.tokenizer import Tokenizer
    from gpu.prompting.prompter import Prompter
    from services.submissions import planning, sources

    access = Access(admin=True, token=spec.hf_auth_token)
    with tempfile.TemporaryDirectory() as scratch:
        hub = Hub(cache=Path(scratch), endpoint=Settings.load().hub_endpoint)
        source = hub.resolve(spec.model_repo, spec.revision, access)
        base = sources.resolve_base(hub, source, spec, access)
        layout = sources.prepare_layout(hub, source, base, access)
        facts = planning.examine(source, layout, "model")
        tokenizer = Tokenizer(layout.folder)
    facts.check_fits(spec.generation_params)
    formatter = Part(source=source, facts=facts, quantization="none").formatter(spec.formatter)
    prompter = Prompter(tokenizer, facts.context_length)

    def show(chat: Conversation) -> ShownPrompt:
        built = prompter.prompt(
            ReplicaRequest(conversation=chat, params=spec.generation_params, formatter=formatter)
        )
        return ShownPrompt(
            prompt=tokenizer.reveal(built.text),
            tokens=len(built.tokens),
            truncated=built.truncated,
            reply_start=built.reply_start,
        )

    return [show(chat) for chat in chats]
