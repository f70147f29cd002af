import json

import pytest

from domain.chat.conversation import ReplicaRequest
from domain.errors import EndpointRejected
from domain.formats.chat_completion import Chunk, Completion
from domain.submission.endpoint_reply import ReplyReader

GROUP = {
    "bot_name": "Ann",
    "chat_history": [{"sender": "Ann", "message": "Hi"}, {"sender": "Bo", "message": "Ho"}],
}


def reader(conversation=None, **params):
    return ReplyReader(ReplicaRequest.parse({"conversation": conversation or {}, "params": params}))


def completion(message, finish="stop", **usage):
    body = {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}
    return Completion().extended(Chunk.model_validate_json(json.dumps(body)))


@pytest.mark.parametrize(
    ("options", "answer", "reply"),
    [
        ({}, "\nOne.\nTwo. ", "One.\nTwo."),
        ({}, "", ""),
        ({}, "<think>\nHm.\n</think>\n\nYes.", "Yes."),
        ({}, "<3 you", "<3 you"),
        ({"thinking": True}, "Hm.</think>Yes.", "Yes."),
        ({"stopping_words": ["{user_name}:"]}, "Yo. You: no", "Yo."),
        ({"stopping_words": ["\n"]}, "<think>\nHm.</think>\nYes.\nNo.", "Yes."),
        ({"conversation": GROUP}, "Ann: Anna is here.", "Anna is here."),
        ({"conversation": GROUP}, "Anna is here.", "Anna is here."),
    ],
)
def test_the_reply_is_found_and_a_stream_only_shows_its_start(options, answer, reply):
    read = reader(**options)
    assert read.reply(completion({"content": answer}), "").model_output == reply
    if read.can_stream:
        shown = [read.certain_text(answer[:size]) for size in range(len(answer) + 1)]
        assert all(reply.startswith(each) for each in shown)
        assert shown[-1] == reply


@pytest.mark.parametrize(
    "answer",
    [
        completion({"content": "", "reasoning_content": "Hm"}, "length"),
        completion({"content": None, "reasoning": "Hm"}, "length"),
        completion({"content": "<think>Hm"}, "length"),
        completion({"content": ""}, "length", completion_tokens_details={"reasoning_tokens": 64}),
        completion({"content": None}, "content_filter"),
    ],
)
def test_a_reply_that_the_server_withheld_is_not_an_empty_reply(answer):
    with pytest.raises(EndpointRejected):
        reader().reply(answer, "")


def test_reasoning_tokens_are_counted_apart_and_missing_usage_is_zero():
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}]
    usage = {"completion_tokens": 30, "completion_tokens_details": {"reasoning_tokens": 25}}
    reply = reader().reply(completion({"content": parts}, "length", **usage), "")
    assert (reply.model_output, reply.chosen.finish) == ("Yes", "length")
    assert (reply.input_tokens, reply.chosen.tokens, reply.thinking_tokens) == (0, 5, 25)
