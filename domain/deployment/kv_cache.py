"""How many tokens of KV cache a request needs, and how many a replica is planned for."""

import math

from domain.chat.params import GenerationParams

CACHE_TOKENS = 32_768  # the least that is planned: sixteen requests of 2,048 tokens
HEADROOM = 4096  # so that short requests can run beside the longest one
_STEP = 8192  # Plans are rounded up to this, so that similar specs share a replica.
SHORTEN = "Lower best_of, max_input_tokens or max_output_tokens."


def longest_request(params: GenerationParams) -> int:
    """The prompt and the thoughts are stored once, and the reply once for each candidate."""
    shared = params.max_input_tokens + params.thinking_tokens
    return shared + params.best_of * params.max_output_tokens


def cache_for(longest: int) -> int:
    """The cache that is planned for a replica whose longest request needs this many tokens."""
    return max(CACHE_TOKENS, _STEP * math.ceil((longest + HEADROOM) / _STEP))


def planned_cache(params: GenerationParams) -> int:
    return cache_for(longest_request(params))
