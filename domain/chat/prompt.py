"""Renders a conversation with a formatter's templates."""

from domain.chat.conversation import Conversation
from domain.chat.draft import Draft, Line
from domain.chat.formatter import Formatter, around, fill


def render(formatter: Formatter, conversation: Conversation) -> str:
    return FormatterPrompt(formatter, conversation).render(Draft.of(conversation))


class FormatterPrompt:
    def __init__(self, formatter: Formatter, conversation: Conversation) -> None:
        self._formatter = formatter
        self._names = conversation.names
        self._continues = conversation.continue_final_message

    @property
    def cuts_messages(self) -> bool:
        return not self._formatter.truncate_by_message

    def render(self, draft: Draft) -> str:
        parts = []
        if draft.persona is not None:
            parts.append(self.persona(draft.persona))
        if draft.scene is not None:
            parts.append(self._fill(self._formatter.prompt_template, prompt=draft.scene))
        if self._continues and draft.lines:
            *finished, last = draft.lines
            opening, _ = around(self._formatter.bot_template, "message")
            ending = self._fill(opening, bot_name=last.speaker) + last.text
        else:
            finished = list(draft.lines)
            ending = self._fill(self._formatter.response_template)
        return "".join([*parts, *map(self._turn, finished), ending])

    def persona(self, text: str) -> str:
        return self._fill(self._formatter.memory_template, memory=text)

    def _turn(self, line: Line) -> str:
        formatter = self._formatter
        if line.role == "assistant":
            return self._spoken(formatter.bot_template, "bot_name", line)
        if line.role == "system" and formatter.has_system_turn:
            return self._fill(formatter.prompt_template, prompt=line.text)
        return self._spoken(formatter.user_template, "user_name", line)

    def _spoken(self, template: str, name: str, line: Line) -> str:
        """If the template has no place for a name, a third party's text carries it."""
        third_party = line.role != "system" and line.speaker != self._names[name]
        text = line.with_name if third_party and f"{{{name}}}" not in template else line.text
        return self._fill(template, message=text, **{name: line.speaker})

    def _fill(self, template: str, **values: str) -> str:
        return fill(template, self._names | values)
