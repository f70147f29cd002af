"""How many tokens of KV cache a request needs, and how many a replica is planned for."""

import math

from domain.chat.params import GenerationParams

CACHE_TOKENS = 32_768  # the least that is planned: sixteen requests of 2,048 tokens
HEADROOM = 4096  # so that short requests can run beside the longest one
_STEP = 8192  # Plans are rounded up to this, so that similar specs share a replica.
SHORTEN = "Lower best_of, max_input_tokens or max_output_tokens."

# The built-in engine stores these models' prompt once, and any other's once for each candidate.
# Phi-3 is left out because its LongRoPE variants are among the others.
SHARING_ARCHITECTURES = frozenset(
    {
        *("CohereForCausalLM", "GemmaForCausalLM", "Gemma2ForCausalLM", "Gemma3ForCausalLM"),
        *("GPT2LMHeadModel", "GPTNeoXForCausalLM", "GraniteForCausalLM", "LlamaForCausalLM"),
        *("MistralForCausalLM", "Olmo2ForCausalLM", "PhiForCausalLM", "Qwen2ForCausalLM"),
        *("Qwen3ForCausalLM", "SmolLM3ForCausalLM", "Starcoder2ForCausalLM"),
    }
)


def request_tokens(prompt: int, candidates: int, output: int, shares_prompt: bool) -> int:
    copies = 1 if shares_prompt else candidates
    return copies * prompt + candidates * output


def longest_request(params: GenerationParams, shares_prompt: bool) -> int:
    """The thoughts come first, and are then part of every candidate's prompt."""
    prompt = params.max_input_tokens + params.thinking_tokens
    return request_tokens(prompt, params.best_of, params.max_output_tokens, shares_prompt)


def cache_for(longest: int) -> int:
    """The cache that is planned for a replica whose longest request needs this many tokens."""
    return max(CACHE_TOKENS, _STEP * math.ceil((longest + HEADROOM) / _STEP))
