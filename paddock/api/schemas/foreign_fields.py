"""The request fields of other servers that Paddock does not apply, and what becomes of them."""

from collections.abc import Mapping
from typing import Any

from domain.chat.param_names import UNSUPPORTED

_EMPTY: tuple[Any, ...] = ("", [], {})

# These would change the reply, so they are refused unless they have a value that turns them off.
_OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "typical", "typ_p", "tfs", "tfs_z"), (1,)),
    **dict.fromkeys(("top_a", "epsilon_cutoff", "eta_cutoff", "skew", "smoothing_factor"), (0,)),
    **dict.fromkeys(("top_n_sigma", "nsigma", "min_keep"), (0, -1)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "penalty_alpha", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("dynatemp", "dynamic_temperature", "use_beam_search"), (False,)),
    **dict.fromkeys(("dynatemp_mode", "dynatemp_range", "dynatemp_min", "dynatemp_max"), (0,)),
    **dict.fromkeys(("encoder_repetition_penalty", "encoder_rep_pen", "guidance_scale"), (1,)),
    **dict.fromkeys(("min_tokens", "min_length", "min_new_tokens"), (0,)),
    **dict.fromkeys(("ignore_eos", "ban_eos_token", "echo"), (False,)),
    **dict.fromkeys(("banned_tokens", "banned_strings", "bad_words", "bad_words_ids"), _EMPTY),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "suffix"), _EMPTY),
    **dict.fromkeys(("grammar", "grammar_string", "json_schema", "structured_outputs"), _EMPTY),
    **dict.fromkeys(("guided_grammar", "guided_json", "guided_regex", "guided_choice"), _EMPTY),
    **dict.fromkeys(("tool_choice", "function_call"), ("auto", "none")),
    "num_beams": (1,),
    "adaptive_target": (-1,),  # Any negative value is off.
}

# These limit the repetition penalty to the last tokens. Ours has no limit.
_PENALTY_RANGES = ("repetition_penalty_range", "rep_pen_range", "repeat_last_n", "penalty_range")

# These only tune a sampler in `_OFF`, so on their own they do nothing.
_TUNING = frozenset(
    {
        *("mirostat_tau", "mirostat_eta", "smoothing_curve", "adaptive_decay", "negative_prompt"),
        *("dynatemp_low", "dynatemp_high", "dynatemp_exponent", "length_penalty", "early_stopping"),
    }
)

# At these values, they ask for what Paddock does anyway. At others they are reported.
_AS_USUAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_PENALTY_RANGES, (0, -1)),
    **dict.fromkeys(("rep_pen_decay", "repetition_decay"), (0,)),
    "rep_pen_slope": (0, 1),
    **dict.fromkeys(("add_bos_token", "skip_special_tokens", "cache_prompt"), (True,)),
    **dict.fromkeys(("temperature_last", "include_stop_str_in_output", "store"), (False,)),
    **dict.fromkeys(("logprobs", "top_logprobs", "n_probs", "max_tokens_second"), (0,)),
}


def refusals(
    fields: Mapping[str, Any], repetition_penalty: float | None, context: int | None
) -> list[str]:
    """One sentence for each field that asks for something that Paddock cannot do."""
    problems = []
    penalizes = repetition_penalty not in (None, 1)
    for name, value in fields.items():
        if name in _OFF and not _is_off(name, value):
            closest = f" (the closest is {UNSUPPORTED[name]})" if name in UNSUPPORTED else ""
            problems.append(f"{name}: is not supported{closest}, so {_how_to_turn_off(name)}")
        elif name in _PENALTY_RANGES and penalizes and not _covers(value, context):
            problems.append(f"{name}: repetition_penalty covers the whole prompt, so set it to 0")
    return problems


def ignored(fields: Mapping[str, Any]) -> list[str]:
    """The fields to report, of those that were not refused."""
    return [
        name
        for name, value in fields.items()
        if name not in _OFF and name not in _TUNING and value not in _AS_USUAL.get(name, ())
    ]


def _covers(penalty_range: Any, context: int | None) -> bool:
    if penalty_range in (0, -1):
        return True
    return isinstance(penalty_range, int) and 0 < (context or 0) <= penalty_range


def _is_off(name: str, value: Any) -> bool:
    if name == "adaptive_target" and isinstance(value, int | float):
        return value < 0
    if name == "min_keep" and value == 1:  # Every sampler keeps at least one token.
        return True
    return value in _OFF[name]


def _how_to_turn_off(name: str) -> str:
    off = _OFF[name][0]
    return f"leave it out or set it to {str(off).lower()}" if off != "" else "leave it out"
