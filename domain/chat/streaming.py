"""How a reply's text travels while it is generated."""

from collections.abc import Callable

from domain.chat.conversation import Reply
from domain.values import Value, omitted

# Called with each new piece of a reply. The pieces add up to the start of its final text.
OnText = Callable[[str], None]


class ReplicaEvent(Value):
    """One JSON line of a replica's `:stream` response. The last has the reply, or an error."""

    text: str = omitted("")
    reply: Reply | None = omitted(None)
    error: str = omitted("")
    status: int = omitted(200, description="The HTTP status that `:predict` would have had.")
