"""What was left out of a prompt to fit its token budget."""

from collections.abc import Sequence

from domain.values import Value, omitted


class Truncation(Value):
    """Empty, and false, if the whole conversation reached the model."""

    messages: int = omitted(0, description="The oldest messages, dropped whole.")
    message_characters: int = omitted(0, description="Cut from messages that were kept.")
    memory_characters: int = omitted(0, description="Cut from the end of the persona.")
    prompt_characters: int = omitted(
        0, description="Cut from the end of the scene, or from the start of a raw prompt."
    )

    def __bool__(self) -> bool:
        return bool(self.model_dump())

    def __str__(self) -> str:
        losses = [
            (self.messages, "message", ""),
            (self.message_characters, "character", " of a message"),
            (self.memory_characters, "character", " of the persona"),
            (self.prompt_characters, "character", " of the prompt"),
        ]
        return ", ".join(
            f"{count:,} {unit}{'' if count == 1 else 's'}{source}"
            for count, unit, source in losses
            if count
        )

    @property
    def warning(self) -> str:
        return f"Left out to fit max_input_tokens: {self}."


def warning_for_many(prompts: Sequence[Truncation]) -> str | None:
    """One warning for a batch of prompts, or None if all of them were whole."""
    losses = [loss for loss in prompts if loss]
    if not losses:
        return None
    return (
        f"{len(losses):,} of {len(prompts):,} prompts were truncated to fit max_input_tokens. "
        f"One lost {losses[0]}."
    )
