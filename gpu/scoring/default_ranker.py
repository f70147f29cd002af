"""The default ranker: rewards fluent, relevant and informative replies without defects."""

from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import load_file

from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.defects import Defect, find_defects
from domain.chat.transcript import read_transcript
from domain.evaluation.default_ranker import packaged_weights, stored_weights
from gpu.scoring import batches
from gpu.scoring.ranker_network import Context, Features, RankerNetwork
from gpu.scoring.text_encoder import TextEncoder

RECENT_MESSAGES = 8
MESSAGE_CHARACTERS = 2000  # read from the end of each
MESSAGE_TOKENS = 128  # encoded from the end of each of the last two
EMPTY_REWARD = -1000.0  # below any word salad
PENALTIES = {  # A refusal has none, since it may be the right reply.
    Defect.CUT_OFF: 1.0,
    Defect.REPETITION: 10.0,
    Defect.ECHO: 10.0,
    Defect.SPEAKS_FOR_USER: 10.0,
    Defect.TEMPLATE_LEAK: 10.0,
}


class DefaultRanker:
    def __init__(
        self, folder: Path, network: RankerNetwork | None = None, on_cpu: bool = False
    ) -> None:
        """`folder` is the encoder's, or an artifact."""
        self._encoder = TextEncoder(folder, on_cpu)
        if network is None:
            network = RankerNetwork()
            network.load_state_dict(load_file(stored_weights(folder) or packaged_weights()))
        self._network = network.eval()

    def score(self, request: ReplicaRequest, texts: list[str]) -> tuple[str, list[float]]:
        """Return the messages that the replies answer, and each reply's reward."""
        conversation = request.conversation
        if request.raw_prompt is not None:
            conversation = read_transcript(request.raw_prompt)
        elif conversation.continue_final_message and conversation.chat_history:
            *earlier, start = conversation.chat_history
            conversation = conversation.model_copy(update={"chat_history": tuple(earlier)})
            texts = [start.message + text for text in texts]
        read = "\n".join(_messages(conversation)[-2:])
        return read, self.rewards_for(conversation, texts)

    def rewards_for(self, conversation: Conversation, texts: Sequence[str]) -> list[float]:
        """A difference between two rewards is roughly the log-odds that one reply is better."""
        rewards = []
        for text, features in zip(texts, self.features(conversation, texts), strict=True):
            defects = find_defects(conversation, text)
            if features is None or Defect.EMPTY in defects:
                rewards.append(EMPTY_REWARD)
            else:
                penalty = sum(PENALTIES.get(defect, 0) for defect in defects)
                rewards.append(self._network.reward(features) - penalty)
        return rewards

    def features(self, conversation: Conversation, texts: Sequence[str]) -> list[Features | None]:
        """None for a text without tokens."""
        context = self._context(conversation)
        rows = [self._encoder.tokenize(text) for text in texts]
        features: list[Features | None] = [None] * len(rows)
        # An encoded reply has a vector for each token, so only a batch of them is kept at a time.
        for indices in batches.split([len(row) for row in rows]):
            replies = self._encoder.encode([rows[index] for index in indices])
            for index, reply in zip(indices, replies, strict=True):
                if reply.tokens:
                    features[index] = self._network.features(context, reply)
        return features

    def _context(self, conversation: Conversation) -> Context:
        tokenize = self._encoder.tokenize
        said = [tokenize(message[-MESSAGE_CHARACTERS:]) for message in _messages(conversation)]
        persona = tokenize(f"{conversation.memory} {conversation.prompt}")[:MESSAGE_TOKENS]
        texts = [tokens[-MESSAGE_TOKENS:] for tokens in [[], persona, *said][-2:]]
        previous, last = self._encoder.encode(texts)
        return Context(last, previous, said)


def _messages(conversation: Conversation) -> list[str]:
    history = conversation.chat_history
    spoken = [each.message for each in history if conversation.role_of(each) != "system"]
    return spoken[-RECENT_MESSAGES:]
