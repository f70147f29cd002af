"""Writes a submission's prompt format as a Jinja chat template.

The templates read messages as `domain.chat.turns` does, and then render them as
`domain.chat.prompt` or `domain.chat.repo_template` would.
"""

import json
from collections.abc import Mapping, Sequence

from domain.chat.conversation import Conversation
from domain.chat.formatter import Formatter, fill
from domain.packaging.adaptations import Example, in_jinja

_DEFAULT_NAMES = Conversation().names

# Everything lives in one namespace, so that no variable of a repo's template is overwritten.
_READ_MESSAGES = r"""
{#- Written by Paddock. Optional variables: bot_name, user_name and scene. -#}
{%- set paddock = namespace(persona=[], turns=[], bot=BOT_NAME, user=USER_NAME) -%}
{%- for message in messages if message.name -%}
  {%- if message.role == "assistant" -%}{%- set paddock.bot = message.name -%}{%- endif -%}
  {%- if message.role == "user" -%}{%- set paddock.user = message.name -%}{%- endif -%}
{%- endfor -%}
{%- set paddock.bot = bot_name | default(paddock.bot, true) -%}
{%- set paddock.user = user_name | default(paddock.user, true) -%}
{%- set paddock.scene = scene | default("", true) -%}
{%- for message in messages -%}
  {%- set role = "system" if message.role == "developer" else message.role -%}
  {%- set content = message.content or "" -%}
  {%- set text = content if content is string else content | map(attribute="text") | join("\n") -%}
  {%- set own_name = {"system": "System", "user": paddock.user, "assistant": paddock.bot} -%}
  {%- if role not in own_name -%}
    {{- raise_exception("The roles are system, user and assistant, not " ~ role) -}}
  {%- elif role == "system" and not paddock.turns -%}
    {%- set paddock.persona = paddock.persona + [text] -%}
  {%- elif role != "system" or text -%}
    {%- set speaker = message.name if message.name and role != "system" else own_name[role] -%}
    {%- set named = text if text.startswith(speaker ~ ":") else speaker ~ ": " ~ text -%}
    {%- set paddock.turns = paddock.turns + [{
      "role": role, "speaker": speaker, "text": text, "named": named,
      "third_party": speaker != own_name[role]
    }] -%}
  {%- endif -%}
{%- endfor -%}
{%- set paddock.persona = paddock.persona | select | join("\n") -%}
"""

_TO_CHAT_MESSAGES = r"""
{#- The persona and the scene are one system message. Where a role is shared, texts carry names. -#}
{%- set paddock.system = [paddock.persona, paddock.scene] | select | join("\n") -%}
{%- set paddock.chat = [{"role": "system", "content": paddock.system}] if paddock.system else [] -%}
{%- set paddock.speakers = {
  "system": [],
  "user": paddock.turns | selectattr("role", "eq", "user") | map(attribute="speaker") | list,
  "assistant": [paddock.bot]
    + paddock.turns | selectattr("role", "eq", "assistant") | map(attribute="speaker") | list
} -%}
{%- set paddock.shared = [] -%}
{%- for role, names in paddock.speakers.items() if names | reject("eq", names[0]) | list -%}
  {%- set paddock.shared = paddock.shared + [role] -%}
{%- endfor -%}
{%- for turn in paddock.turns -%}
  {%- set content = turn.named if turn.role in paddock.shared else turn.text -%}
  {%- set paddock.chat = paddock.chat + [{"role": turn.role, "content": content}] -%}
{%- endfor -%}
{%- set paddock.replies = add_generation_prompt | default(false) -%}
"""


def from_formatter(formatter: Formatter, start: str, reply_opening: str) -> str:
    """`start` precedes the prompt, as a BOS token does. `reply_opening` follows it."""
    names = {"bot_name": "paddock.bot", "user_name": "paddock.user"}

    def output(template: str, **values: str) -> str:
        return f"{{{{- {_expression(template, names | values)} -}}}}"

    def spoken(template: str, name: str) -> str:
        has_name = f"{{{name}}}" in template
        text = "turn.text" if has_name else "(turn.named if turn.third_party else turn.text)"
        return output(template, message=text, **{name: "turn.speaker"})

    user = spoken(formatter.user_template, "user_name")
    system = user
    if formatter.has_system_turn:
        system = output(formatter.prompt_template, prompt="turn.text")
    lines = [
        _read_messages(),
        *_text(start),
        output(formatter.memory_template, memory="paddock.persona"),
        output(formatter.prompt_template, prompt="paddock.scene"),
        "{%- for turn in paddock.turns -%}",
        '  {%- if turn.role == "assistant" -%}',
        f"    {spoken(formatter.bot_template, 'bot_name')}",
        '  {%- elif turn.role == "user" -%}',
        f"    {user}",
        "  {%- else -%}",
        f"    {system}",
        "  {%- endif -%}",
        "{%- endfor -%}",
        "{%- if add_generation_prompt -%}",
        f"  {output(formatter.response_template)}",
        *_text(reply_opening),
        "{%- endif -%}",
    ]
    return "\n".join(lines) + "\n"


def around_repo_template(
    source: str, examples: Sequence[Example], thinking: bool, reply_opening: str
) -> str:
    """The repo's template, unedited, between Paddock's changes to its input and to its end."""
    switches = ["enable_thinking", "thinking"] if thinking else ["enable_thinking"]
    lines = [
        _read_messages(),
        _TO_CHAT_MESSAGES.strip(),
        *in_jinja(examples),
        *(f"{{%- set {name} = {json.dumps(thinking)} -%}}" for name in switches),
        "{#- The repo's own template follows. -#}",
        # No final dash, which would also strip the spaces that the repo's template starts with.
        "{%- set messages = paddock.chat %}",
        source.removesuffix("\n").removesuffix("\r"),  # Jinja drops a template's last line break.
    ]
    opening = _literal(reply_opening)
    if not thinking:
        opening += ' ~ (paddock.bot ~ ":" if "assistant" in paddock.shared else "")'
    return "\n".join(lines) + f'{{{{ ({opening}) if paddock.replies else "" }}}}\n'


def _read_messages() -> str:
    text = _READ_MESSAGES.strip()
    for name, default in _DEFAULT_NAMES.items():
        text = text.replace(name.upper(), _literal(default))
    return text


def _expression(template: str, values: Mapping[str, str]) -> str:
    """A formatter's template as an expression. `values` gives one for each placeholder."""
    marked = fill(template, {name: f"\0{name}\0" for name in values})  # No template holds a NUL.
    parts = [
        values[piece] if is_placeholder % 2 else _literal(piece)
        for is_placeholder, piece in enumerate(marked.split("\0"))
        if piece
    ]
    return " ~ ".join(parts) or '""'


def _text(text: str) -> list[str]:
    return [f"{{{{- {_literal(text)} -}}}}"] if text else []


def _literal(text: str) -> str:
    """Inside a string literal, Jinja's own syntax is only text. Jinja reads JSON's escapes."""
    return json.dumps(text, ensure_ascii=False)
