"""A submission's sampling parameters as transformers' generation config, and what it lacks."""

from collections.abc import Iterator
from typing import Any

from domain.chat.params import GREEDY_BELOW, GenerationParams


def sampling_config(params: GenerationParams) -> dict[str, Any]:
    """`top_k` is written even when it is off, because transformers' default is 50."""
    config: dict[str, Any] = {
        "max_new_tokens": params.max_output_tokens + params.thinking_tokens,
        "do_sample": _samples(params),
    }
    if _samples(params):
        config["temperature"] = params.temperature
        config["top_k"] = max(params.top_k, 0)
        config["top_p"] = params.top_p
        if params.min_p:
            config["min_p"] = params.min_p
    if params.repetition_penalty != 1:
        config["repetition_penalty"] = params.repetition_penalty
    if params.logit_bias:
        config["sequence_bias"] = [[[token], bias] for token, bias in params.logit_bias.items()]
    return config


def not_reproduced(params: GenerationParams, ranker: str | None) -> Iterator[str]:
    """The parameters in use that `generate` has no equal for."""
    if _samples(params) and params.best_of > 1:
        yield (
            f"best_of: Paddock sampled {params.best_of} replies, and its ranker ({ranker}) chose "
            "one. transformers returns a single sample. To judge that, resubmit with best_of 1."
        )
    unsupported = {
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "dry_multiplier": params.dry_multiplier,
        "xtc_probability": _samples(params) and params.xtc_probability,
    }
    for name, value in unsupported.items():
        if value:
            yield f"{name}: it was {value:g}, and transformers has no such sampler."
    if _samples(params) and params.min_p and params.top_p < 1:
        yield "min_p: Paddock applies it before top_p, and transformers after."
    if params.thinking:
        yield (
            "thinking: Paddock limited and hid the thought. transformers returns it before the "
            "reply, with one token limit for both, and does not stop at stopping words."
        )


def _samples(params: GenerationParams) -> bool:
    return params.temperature >= GREEDY_BELOW
