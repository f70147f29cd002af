"""What a caller asks of a submission, and the request that each of its models then gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.params import GenerationParams
from domain.deployment.engines import check_engine_supports
from domain.deployment.kv_cache import HEADROOM, longest_request
from domain.deployment.resources import EngineName
from domain.submission.endpoint import EndpointSpec
from domain.submission.plan import BlendPlan, Member
from domain.submission.submission import Submission


@dataclass(frozen=True)
class Query:
    conversation: Conversation = field(default_factory=Conversation)
    seed: int | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of the generation parameters
    raw_prompt: str | None = None  # continued instead of the conversation
    is_check: bool = False  # No later turn follows it.

    def request(self, member: Member) -> ReplicaRequest:
        request = self._configured(member).request(self.conversation, self.seed)
        # An adapter's check must not push its neighbours' chats out of the prefix cache.
        cache_prompt = not (self.is_check and request.adapter)
        changes = {"raw_prompt": self.raw_prompt, "cache_prompt": cache_prompt}
        return request.model_copy(update=changes)

    def endpoint_request(self, spec: EndpointSpec) -> ReplicaRequest:
        request = ReplicaRequest(conversation=self.conversation, seed=self.seed)
        changes = {"params": spec.params_with(self.overrides), "raw_prompt": self.raw_prompt}
        return request.model_copy(update=changes)

    def choice(self, plan: BlendPlan, texts: Sequence[str]) -> ReplicaRequest:
        """The request that ranks the replies of a blend's members."""
        members = tuple(self._configured(member) for member in plan.members)
        request = plan.model_copy(update={"members": members}).choice(self.conversation, texts)
        return request.model_copy(update={"raw_prompt": self.raw_prompt})

    def params(self, submission: Submission) -> list[GenerationParams]:
        """The parameters that each of the submission's models would reply with."""
        if submission.is_endpoint:
            return [submission.endpoint.params_with(self.overrides)]
        plan = submission.planned
        members = plan.members if isinstance(plan, BlendPlan) else [submission.single]
        return [self._configured(member).params for member in members]

    def check(self, submission: Submission, engine: EngineName) -> None:
        """Raise `InvalidInput` if the submission cannot reply with these parameters."""
        for params in self.params(submission):
            if not submission.is_endpoint:
                check_engine_supports(engine, params)

    def _configured(self, member: Member) -> Member:
        if self.raw_prompt is not None:
            # The submission's stopping words suit its formatter, which a raw prompt replaces.
            params = member.params.model_copy(update={"stopping_words": []})
            member = member.model_copy(update={"params": params})
        if not self.overrides:
            return member
        own_input = member.params.max_input_tokens
        input_tokens = self.overrides.get("max_input_tokens", own_input)
        if input_tokens <= own_input:
            return member.with_params(self.overrides)
        # Clients send their context size whatever the prompt's length, so it is never refused.
        member = member.with_params({**self.overrides, "max_input_tokens": own_input})
        return member.with_params({"max_input_tokens": min(input_tokens, _max_input(member))})


def _max_input(member: Member) -> int:
    """The longest prompt that fits the model's context, and the planned cache beside the reply."""
    params = member.params
    spare = member.plan.cache_tokens - HEADROOM - longest_request(params)
    by_memory = params.max_input_tokens + spare
    return max(params.max_input_tokens, min(by_memory, member.plan.context_length or by_memory))
