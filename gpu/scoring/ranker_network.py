"""The default ranker's trained part: small heads on a frozen encoder, and the features' weights."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence

from gpu.scoring.text_encoder import EncodedText

WIDTH = 384  # of the encoder
VOCABULARY = 30_522
HIDDEN = 128
FLUENT_LOG_ODDS = 2  # Half of the training texts are spoilt, but far fewer real replies are.
COMMON_WORD_NATS = 6  # Words more frequent than this, such as "the" and "like", say nothing.
TYPICAL_NATS = 40  # about ten content words
NEARBY_TOKENS = 24  # A long reply may come back to a word.


class Context(NamedTuple):
    """What a reply is judged against."""

    last: EncodedText
    previous: EncodedText  # the message before the last, or else the persona
    said: list[list[int]]  # the tokens of each recent message


class Features(NamedTuple):
    fluency: float  # the log-probability that the reply is well-formed language
    relevance: float  # the log-probability that it follows the last two messages
    information: float  # 0 to 1: how much it says that is new, times the probability of relevance
    repeated_words: float  # the share of its content that it has just said
    repeated_phrases: float  # the share of its token pairs that it has just used
    copying: float  # the share of its token triples that a recent message has


class FluencyHead(nn.Module):
    """Tells real text from spoilt text: the mean of a logit for each token."""

    def __init__(self) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.1)
        self.first = nn.Conv1d(WIDTH, HIDDEN, 3, padding=1)
        self.second = nn.Conv1d(HIDDEN, HIDDEN, 3, padding=1)
        self.out = nn.Conv1d(HIDDEN, 1, 1)

    def forward(self, texts: Sequence[EncodedText]) -> Tensor:
        states = pad_sequence([text.states for text in texts], batch_first=True).float().mT
        lengths = torch.tensor([len(text.tokens) for text in texts])
        mask = torch.arange(states.shape[2]) < lengths[:, None, None]
        hidden = self.first(self.dropout(states)).relu() * mask
        hidden = hidden + self.second(hidden).relu()
        logits: Tensor = (self.out(hidden) * mask).sum((1, 2)) / lengths
        return logits


class RelevanceHead(nn.Module):
    """Tells the next turn from another: the encoder's similarity, and a learnt correction."""

    def __init__(self) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.3)
        self.context = nn.Linear(4 * WIDTH, HIDDEN)
        self.reply = nn.Linear(2 * WIDTH, HIDDEN)
        self.similarity = nn.Parameter(torch.tensor([10.0, 4.0]))
        self.bias = nn.Parameter(torch.tensor(-3.0))

    def forward(
        self,
        last: Sequence[EncodedText],
        previous: Sequence[EncodedText],
        replies: Sequence[EncodedText],
    ) -> Tensor:
        """The log-odds for each context (a row) and reply (a column)."""
        contexts = torch.cat([_vectors(last), _vectors(previous)], dim=1)
        learnt = (
            self.context(self.dropout(contexts)) @ self.reply(self.dropout(_vectors(replies))).T
        )
        topics = self.similarity[0] * _meanings(last) + self.similarity[1] * _meanings(previous)
        logits: Tensor = learnt + topics @ _meanings(replies).T + self.bias
        return logits


class RankerNetwork(nn.Module):
    surprisal: Tensor  # of each token, in nats, by its frequency in the training texts
    weights: Tensor  # of the features

    def __init__(self) -> None:
        super().__init__()
        self.fluency = FluencyHead()
        self.relevance = RelevanceHead()
        self.register_buffer("surprisal", torch.zeros(VOCABULARY))
        self.register_buffer("weights", torch.zeros(len(Features._fields)))

    @torch.inference_mode()
    def features(self, context: Context, reply: EncodedText) -> Features:
        relevance = self.relevance([context.last], [context.previous], [reply])
        return Features(
            fluency=float(logsigmoid(self.fluency([reply]) + FLUENT_LOG_ODDS)),
            relevance=float(logsigmoid(relevance)),
            information=self._information(reply.tokens, context.said) * float(relevance.sigmoid()),
            repeated_words=self._repeated_content(reply.tokens),
            repeated_phrases=_share(_recurs(_ngrams(reply.tokens, 2))),
            copying=_copied_share(reply.tokens, context.said),
        )

    def reward(self, features: Features) -> float:
        return float(self.weights @ torch.tensor(features))

    def _content(self, tokens: list[int]) -> Tensor:
        """How much each token says, in nats."""
        return (self.surprisal[tokens] - COMMON_WORD_NATS).relu()

    def _information(self, tokens: list[int], said: list[list[int]]) -> float:
        """It levels off, so that padding a reply gains little."""
        new = sorted(set(tokens).difference(*said))
        return float(1 - torch.exp(-self._content(new).sum() / TYPICAL_NATS))

    def _repeated_content(self, tokens: list[int]) -> float:
        content = self._content(tokens)
        repeated = content[torch.tensor(_recurs(tokens))]
        return float(repeated.sum() / (content.sum() + COMMON_WORD_NATS))  # "No, no." is fine.


def _recurs(items: Sequence[Hashable]) -> list[bool]:
    return [item in items[max(0, n - NEARBY_TOKENS) : n] for n, item in enumerate(items)]


def _copied_share(tokens: list[int], said: list[list[int]]) -> float:
    known = {triple for message in said for triple in _ngrams(message, 3)}
    return _share([triple in known for triple in _ngrams(tokens, 3)])


def _share(flags: list[bool]) -> float:
    return sum(flags) / max(1, len(flags))


def _meanings(texts: Sequence[EncodedText]) -> Tensor:
    return torch.stack([text.meaning for text in texts])


def _vectors(texts: Sequence[EncodedText]) -> Tensor:
    styles = torch.stack([text.style for text in texts])
    return torch.cat([styles, _meanings(texts)], dim=1)


def _ngrams(tokens: list[int], size: int) -> list[tuple[int, ...]]:
    return [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]
