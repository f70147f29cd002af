"""A replica: formats and truncates the prompt, samples candidates, and ranks them."""

import asyncio
from collections.abc import Callable

from domain.chat.conversation import Candidate, ReplicaRequest, Reply
from domain.chat.prompt import fit
from domain.chat.replies import pick_best, stopping_words
from domain.errors import InvalidInput
from gpu.engine.base import BaseEngine
from gpu.engine.generation import GenerationRequest
from gpu.scoring.reward import RewardModel


class Replica:
    """Without a reward model, candidates are ranked by mean log-probability per token."""

    def __init__(self, engine: BaseEngine, reward: RewardModel | None = None) -> None:
        self._engine = engine
        self._reward = reward
        self._tokenizer = engine.tokenizer

    async def step_seconds(self) -> float:
        return await self._engine.step_seconds()

    async def answer(
        self, request: ReplicaRequest, on_text: Callable[[str], None] | None = None
    ) -> Reply:
        prompt = await asyncio.to_thread(self._prompt, request)
        tokens = self._tokenizer.encode_prompt(prompt)
        candidates = await self._candidates(request, tokens, prompt.endswith(":"), on_text)
        reward_input = None
        if self._reward:
            reward_input, candidates, best = await _rank_by_reward(
                self._reward, request, candidates
            )
        else:
            best = await asyncio.to_thread(pick_best, candidates, request.conversation)
        return Reply(
            model_output=best.text,
            model_input=self._tokenizer.reveal(prompt),
            reward_input=reward_input,
            input_tokens=len(tokens),
            candidates=tuple(candidates),
        )

    def _prompt(self, request: ReplicaRequest) -> str:
        params = request.params
        budget = params.max_input_tokens
        if context := self._engine.context_length:
            budget = min(budget, context - params.max_output_tokens)
        return fit(
            request.formatter.map(self._tokenizer.protect),
            request.conversation,
            budget,
            count=lambda text: len(self._tokenizer.encode_prompt(text)),
        )

    async def _candidates(
        self,
        request: ReplicaRequest,
        prompt: list[int],
        leading_space: bool,
        on_text: Callable[[str], None] | None,
    ) -> list[Candidate]:
        params = request.params
        if not request.texts:
            words = stopping_words(params.stopping_words, request.conversation)
            generation = GenerationRequest(
                prompt, params, words, request.seed, request.full_length, on_text=on_text
            )
            return await asyncio.wrap_future(self._engine.submit(generation))

        forced = []
        for text in request.texts:
            ids = self._tokenizer.encode(f" {text}" if leading_space else text)
            forced.append(ids[: params.max_output_tokens] or [0])
        scores = [0.0] * len(forced)
        if not self._reward:
            scoring = GenerationRequest(prompt, params, forced=forced)
            scored = await asyncio.wrap_future(self._engine.submit(scoring))
            scores = [candidate.score for candidate in scored]
        return [
            Candidate(text=text, score=score, tokens=len(tokens), finish="stop")
            for text, score, tokens in zip(request.texts, scores, forced, strict=True)
        ]


class Ranker:
    """A replica that holds only a reward model, for a reward blend."""

    def __init__(self, reward: RewardModel) -> None:
        self._reward = reward

    async def step_seconds(self) -> float:
        return 0

    async def answer(
        self, request: ReplicaRequest, on_text: Callable[[str], None] | None = None
    ) -> Reply:
        if not request.texts:
            raise InvalidInput(
                "This replica only ranks texts and cannot generate.", "Send `texts`."
            )
        given = [Candidate(text=text, score=0, tokens=0, finish="stop") for text in request.texts]
        reward_input, candidates, best = await _rank_by_reward(self._reward, request, given)
        return Reply(
            model_output=best.text,
            model_input="",
            reward_input=reward_input,
            input_tokens=0,
            candidates=tuple(candidates),
        )


async def _rank_by_reward(
    reward: RewardModel, request: ReplicaRequest, candidates: list[Candidate]
) -> tuple[str, list[Candidate], Candidate]:
    """Return the reward prompt, the scored candidates, and the best, preferring non-empty ones."""
    texts = [candidate.text for candidate in candidates]
    reward_input, scores = await asyncio.to_thread(reward.score, request, texts)
    scored = [
        candidate.model_copy(update={"score": score})
        for candidate, score in zip(candidates, scores, strict=True)
    ]
    best = max(scored, key=lambda each: (bool(each.text), each.score))
    return reward_input, scored, best
