"""Builds the exact prompt for a request, for the replica, the ranker and `paddock prompt`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from domain.chat.conversation import Conversation, ReplicaRequest, Role
from domain.chat.draft import Draft, PromptFormat
from domain.chat.fitting import fit, fit_text
from domain.chat.markers import Markers, thinking_format
from domain.chat.params import GenerationParams
from domain.chat.prompt import FormatterPrompt
from domain.chat.repo_template import Ending, RepoTemplate, TemplatePrompt
from domain.chat.truncation import Truncation
from domain.errors import InvalidInput
from gpu.model.tokenizer import Tokenizer
from gpu.prompting.jinja import run_template

_MERGE_SLACK = 8  # Texts can take a few more tokens when they are joined.


@dataclass(frozen=True)
class Prompt:
    text: str  # with its control tokens protected
    tokens: list[int]
    truncated: Truncation
    markers: Markers
    encode: Callable[[str], list[int]]  # as `text` was encoded
    reply_prefix: str  # the speaker's name, in a group chat
    reply_start: str  # all that is written for the model, unless it thinks first
    thinking_budget: int


class Prompter:
    def __init__(self, tokenizer: Tokenizer, context_length: int | None) -> None:
        self._tokenizer = tokenizer
        self._context_length = context_length
        self._thinking = thinking_format(tokenizer.is_control)
        self._template = cache(self._load_template)
        self.template_markers = cache(self._read_markers)

    def prompt(self, request: ReplicaRequest) -> Prompt:
        chat = request.conversation
        params = request.params
        continues = request.continues
        tokenizer = self._tokenizer
        form: PromptFormat
        if request.formatter.use_chat_template and request.raw_prompt is None:
            markers = self.template_markers(params.thinking)
            form = self.template_prompt(chat, "continue" if continues else "reply", params.thinking)
            reply_prefix = "" if continues else form.reply_prefix
            encode = tokenizer.encode  # A template writes the BOS token, if the model has one.
        else:
            markers = Markers.of_formatter(request.formatter, self._thinking)
            form = FormatterPrompt(request.formatter.map(tokenizer.protect), chat)
            reply_prefix = ""
            encode = tokenizer.encode_prompt

        budget = self._budget(params, markers, reply_prefix)
        if request.raw_prompt is None:
            text, truncated = fit(form, Draft.of(chat), budget, lambda text: len(encode(text)))
        else:
            raw, truncated = fit_text(
                request.raw_prompt, budget, lambda text: len(encode(tokenizer.protect(text)))
            )
            text = tokenizer.protect(raw)
        replies_at_once = not (continues or params.thinking)
        return Prompt(
            text=text,
            tokens=encode(text),
            truncated=truncated,
            markers=markers,
            encode=encode,
            reply_prefix=reply_prefix,
            reply_start=markers.reply_opening + reply_prefix if replies_at_once else "",
            thinking_budget=self._thinking_budget(params),
        )

    def template_prompt(
        self, chat: Conversation, ending: Ending, thinking: bool = False
    ) -> TemplatePrompt:
        protect = self._tokenizer.protect_rendered
        return TemplatePrompt(self._template(thinking), chat, ending, self._escape, protect)

    def _thinking_budget(self, params: GenerationParams) -> int:
        """A thought may take at most half of the context that the reply leaves."""
        if self._context_length is None:
            return params.max_thinking_tokens
        return min(
            params.max_thinking_tokens, (self._context_length - params.max_output_tokens) // 2
        )

    def _budget(self, params: GenerationParams, markers: Markers, reply_prefix: str) -> int:
        if self._context_length is None:
            return params.max_input_tokens
        following = markers.reply_opening
        reserved = params.max_output_tokens
        if params.thinking or self._tokenizer.is_control(markers.thinking.start):
            # A model that starts to think unasked is given an empty thought.
            following = max(following, markers.thought_opening + markers.thinking.closing, key=len)
        if params.thinking:
            reserved += self._thinking_budget(params) + _MERGE_SLACK
        reserved += len(self._tokenizer.encode(self._tokenizer.protect(following) + reply_prefix))
        return min(params.max_input_tokens, self._context_length - reserved)

    def _escape(self, role: Role, text: str) -> str:
        """Templates look for the model's own earlier thoughts, to leave them out."""
        escape = self._tokenizer.escape
        if role == "assistant" and (thought := self._thinking.leading(text)):
            opening, content, closing = thought.groups()
            return opening + escape(content) + closing + escape(text[thought.end() :])
        return escape(text)

    def _load_template(self, thinking: bool) -> RepoTemplate:
        source = self._tokenizer.chat_template
        if source is None:
            raise InvalidInput(
                "The model has no chat template.",
                "Choose another formatter, or write the templates out.",
            )
        return RepoTemplate(partial(run_template, source, self._tokenizer.named_tokens), thinking)

    def _read_markers(self, thinking: bool) -> Markers:
        return Markers.of_template(self._template(thinking), self._thinking)
