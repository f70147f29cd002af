"""Finds the reply in an endpoint's answer: after any thought, and before any stopping word."""

from domain.chat.conversation import Candidate, ReplicaRequest, Reply
from domain.chat.endpoint_messages import may_open_thought, without_thought
from domain.chat.replies import cut_at_stop, stopping_words, without_partial
from domain.chat.repo_template import ChatMessages
from domain.errors import EndpointRejected
from domain.formats.chat_completion import Completion
from domain.submission.endpoint import given

MAX_SERVER_STOPS = 4  # OpenAI's limit
_NO_REPLY = ("content_filter", "tool_calls", "function_call", "error", "abort")  # finish reasons


class ReplyReader:
    def __init__(self, request: ReplicaRequest) -> None:
        conversation = request.conversation
        self._thinking = request.params.thinking
        self._stops = stopping_words(given(request.params).get("stopping_words", ()), conversation)
        self._name = ChatMessages(conversation).reply_prefix

    @property
    def server_stops(self) -> list[str]:
        """The stopping words to send. A server would also apply them to a thought."""
        return [] if self._thinking else self._stops[:MAX_SERVER_STOPS]

    @property
    def can_stream(self) -> bool:
        """A thought that the prompt has opened looks like a reply until it closes."""
        return not self._thinking

    def certain_text(self, so_far: str) -> str:
        """The start of the reply, without anything that the rest of a stream could remove."""
        if may_open_thought(so_far) or self._name.startswith(without_thought(so_far, False)):
            return ""
        text, stopped = self._text(so_far)
        return (text if stopped else without_partial(text, self._stops)).rstrip()

    def reply(self, completion: Completion, model_input: str) -> Reply:
        """Raises if the server withheld the reply, so that it is not taken for an empty one."""
        reason = completion.finish_reason
        if reason in _NO_REPLY:
            raise EndpointRejected(
                f"The endpoint gave no reply: its finish_reason is {reason}.",
                "See the server's log or its content policy.",
            )
        text, stopped = self._text(completion.text)
        after_thought = without_thought(completion.text, self._thinking)
        reasoned = completion.reasoned or after_thought != completion.text.lstrip()
        if reasoned and not after_thought:
            raise EndpointRejected(
                "The endpoint's model reasoned, and ended before its reply.",
                "Switch its reasoning off in extra_body. Or, in generation_params, set "
                "thinking: true and enough max_thinking_tokens.",
            )
        candidate = Candidate(
            text=text.rstrip(),
            score=0,
            tokens=max(0, completion.output_tokens - completion.reasoning_tokens),
            finish="length" if reason == "length" and not stopped else "stop",
        )
        return Reply(
            model_output=candidate.text,
            model_input=model_input,
            reward_input=None,
            input_tokens=completion.input_tokens,
            candidates=(candidate,),
            thinking_tokens=completion.reasoning_tokens,
        )

    def _text(self, answer: str) -> tuple[str, bool]:
        """The reply, and whether a stopping word has ended it."""
        text = without_thought(answer, self._thinking).removeprefix(self._name).lstrip()
        before_stop = cut_at_stop(text, self._stops)
        return (text, False) if before_stop is None else (before_stop, True)
