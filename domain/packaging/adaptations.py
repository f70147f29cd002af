"""`domain.chat.adaptations` in Jinja, and the choice of those that a chat needs.

A replica finds them by trying the template on each chat, which a template cannot do to itself. So
they are found beforehand on sample chats, and looked up by the chat's kind.
"""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

from domain.chat import adaptations
from domain.chat.adaptations import GO_ON, OPENER, Adaptation, Messages, adapted, fewest_first

Example = tuple[Messages, Messages]  # a chat, and the same chat as a replica adapts it

# A chat's shape has a letter for each message's role, in capitals if the message is empty. Its
# kind is whether it has a persona, who speaks first and last, and which of these the shape holds.
_TRAITS = ("u", "uu", "aa", "us", "as", "U", "A")
_KIND = r"""
{#- Which changes this kind of chat needs before the repo's template takes it. -#}
{%- set paddock.shape = "" -%}
{%- for message in (paddock.chat[1:] if paddock.system else paddock.chat) -%}
  {%- set letter = message.role[0] if message.content | trim else message.role[0] | upper -%}
  {%- set paddock.shape = paddock.shape ~ letter -%}
{%- endfor -%}
{%- set paddock.kind = [
  "persona" if paddock.system else "none",
  paddock.shape[:1] ~ "-" ~ paddock.shape[-1:]
] + TRAITS | select("in", paddock.shape) | list -%}
{%- set paddock.kind = paddock.kind | join(" ") -%}
""".replace("TRAITS", json.dumps(_TRAITS))

# Each changes the list `paddock.chat`. They are in the order in which they are applied.
_IN_JINJA: dict[Adaptation, str] = {
    adaptations.drop_empty: r"""
{#- Leave out empty messages. -#}
{%- set paddock.kept = [] -%}
{%- for message in paddock.chat if message.content | trim -%}
  {%- set paddock.kept = paddock.kept + [message] -%}
{%- endfor -%}
{%- set paddock.chat = paddock.kept -%}
""",
    adaptations.late_system_as_user: r"""
{#- A later system message joins the user's messages next to it. -#}
{%- set paddock.kept = [] -%}
{%- set paddock.run = [] -%}
{%- for message in paddock.chat + [none] -%}
  {%- if message and loop.first and message.role == "system" -%}
    {%- set paddock.kept = [message] -%}
  {%- elif message and message.role != "assistant" -%}
    {%- set paddock.run = paddock.run + [message] -%}
  {%- else -%}
    {%- if paddock.run | selectattr("role", "eq", "system") | list -%}
      {%- set content = paddock.run | map(attribute="content") | select | join("\n\n") -%}
      {%- set paddock.run = [{"role": "user", "content": content}] -%}
    {%- endif -%}
    {%- set paddock.kept = paddock.kept + paddock.run + ([message] if message else []) -%}
    {%- set paddock.run = [] -%}
  {%- endif -%}
{%- endfor -%}
{%- set paddock.chat = paddock.kept -%}
""",
    adaptations.persona_as_user: r"""
{#- The persona opens the first user message. -#}
{%- if paddock.chat and paddock.chat[0].role == "system" -%}
  {%- set paddock.end = 2 if paddock.chat[1:] and paddock.chat[1].role == "user" else 1 -%}
  {%- set paddock.texts = paddock.chat[:paddock.end] | map(attribute="content") | select -%}
  {%- set paddock.opening = {"role": "user", "content": paddock.texts | join("\n\n")} -%}
  {%- set paddock.chat = [paddock.opening] + paddock.chat[paddock.end:] -%}
{%- endif -%}
""",
    adaptations.join_same_role: r"""
{#- Neighbours of the same role are joined. -#}
{%- set paddock.kept = [] -%}
{%- for message in paddock.chat -%}
  {%- if paddock.kept and paddock.kept[-1].role == message.role -%}
    {%- set content = [paddock.kept[-1].content, message.content] | select | join("\n\n") -%}
    {%- set paddock.kept = paddock.kept[:-1] + [{"role": message.role, "content": content}] -%}
  {%- else -%}
    {%- set paddock.kept = paddock.kept + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set paddock.chat = paddock.kept -%}
""",
    adaptations.user_first: r"""
{#- The user speaks first. -#}
{%- set paddock.at = 1 if paddock.chat and paddock.chat[0].role == "system" else 0 -%}
{%- if not paddock.chat[paddock.at:] or paddock.chat[paddock.at].role != "user" -%}
  {%- set paddock.opener = [{"role": "user", "content": "OPENER"}] -%}
  {%- set paddock.chat = paddock.chat[:paddock.at] + paddock.opener + paddock.chat[paddock.at:] -%}
{%- endif -%}
""".replace("OPENER", OPENER),
    adaptations.user_last: r"""
{#- A reply follows a message of the user. -#}
{%- if paddock.replies and paddock.chat and paddock.chat[-1].role == "assistant" -%}
  {%- set paddock.chat = paddock.chat + [{"role": "user", "content": "GO_ON"}] -%}
{%- endif -%}
""".replace("GO_ON", GO_ON),
    adaptations.content_in_parts: r"""
{#- Each text is a list of one part. -#}
{%- set paddock.kept = [] -%}
{%- for message in paddock.chat -%}
  {%- set parts = [{"type": "text", "text": message.content}] -%}
  {%- set paddock.kept = paddock.kept + [{"role": message.role, "content": parts}] -%}
{%- endfor -%}
{%- set paddock.chat = paddock.kept -%}
""",
}


def in_jinja(examples: Sequence[Example]) -> list[str]:
    """The Jinja blocks that adapt chats as in the examples. Most templates need none."""
    by_kind = defaultdict(list)
    for example in examples:
        by_kind[_kind(example[0])].append(example)
    needs = {kind: _best(group) for kind, group in by_kind.items()}
    # A kind without an example gets all that any chat with a user needs, so as not to be refused.
    default = _union(need for kind, need in needs.items() if "u" in kind.split())
    rows = [
        f'  "{kind}": {_names(needs[kind])}'
        for kind, group in by_kind.items()
        if _matches(group, default) < _matches(group, needs[kind])
    ]
    if not rows:
        return [_IN_JINJA[adaptation].strip() for adaptation in default]
    table = ",\n".join(rows)
    lookup = f"{{\n{table}\n}}.get(paddock.kind, {_names(default)})"
    blocks = [_KIND.strip(), f"{{%- set paddock.needs = {lookup} -%}}"]
    for adaptation in _union(needs.values()):
        blocks.append(f'{{%- if "{adaptation.__name__}" in paddock.needs -%}}')
        blocks.append(textwrap.indent(_IN_JINJA[adaptation].strip(), "  "))
        blocks.append("{%- endif -%}")
    return blocks


def _union(needs: Iterable[tuple[Adaptation, ...]]) -> tuple[Adaptation, ...]:
    needed = set(chain.from_iterable(needs))
    return tuple(adaptation for adaptation in _IN_JINJA if adaptation in needed)


def _best(examples: Sequence[Example]) -> tuple[Adaptation, ...]:
    return max(fewest_first(), key=lambda candidate: _matches(examples, candidate))


def _matches(examples: Sequence[Example], candidate: tuple[Adaptation, ...]) -> int:
    return sum(adapted(chat, candidate) == served for chat, served in examples)


def _kind(chat: Messages) -> str:
    """As `_KIND` computes it."""
    has_persona = chat[0].role == "system"
    history = chat[1:] if has_persona else chat
    shape = "".join(m.role[0] if m.content.strip() else m.role[0].upper() for m in history)
    traits = (trait for trait in _TRAITS if trait in shape)
    return " ".join(["persona" if has_persona else "none", f"{shape[:1]}-{shape[-1:]}", *traits])


def _names(chosen: tuple[Adaptation, ...]) -> str:
    return json.dumps([adaptation.__name__ for adaptation in chosen])
