"""What other tools call our sampling parameters, and which of their samplers we lack."""

_OTHER_NAMES = {
    "temperature": ("temp",),
    "repetition_penalty": ("rep_pen", "repeat_penalty", "rep_penalty"),
    "presence_penalty": ("presence_pen", "pres_pen"),
    "frequency_penalty": ("freq_pen", "frequency_pen"),
    "dry_penalty_last_n": ("dry_range", "dry_penalty_range"),
    "dry_sequence_breakers": ("dry_sequence_breaker", "dry_breakers"),
    "logit_bias": (
        *("logit_biases", "sequence_bias", "token_bias"),
        *("custom_token_bans", "bad_words_ids", "suppress_tokens"),
    ),
    "stopping_words": (
        *("stop", "stops", "stop_sequence", "stop_sequences", "stop_strings", "stop_words"),
        *("stopping_strings", "custom_stopping_strings", "antiprompt", "reverse_prompt"),
    ),
    "max_input_tokens": (
        *("max_context_length", "max_context", "context_length", "context_size", "ctx_size"),
        *("n_ctx", "num_ctx", "truncation_length", "truncate_prompt_tokens"),
        *("max_model_len", "max_seq_len", "max_prompt_tokens"),
    ),
    "max_output_tokens": (
        *("max_tokens", "max_new_tokens", "max_completion_tokens", "max_tokens_to_sample"),
        *("max_length", "max_gen_len", "num_predict", "n_predict", "amount_gen", "genamt"),
    ),
    "thinking": ("think", "enable_thinking", "reasoning", "reasoning_effort"),
    "max_thinking_tokens": (
        *("thinking_budget", "thinking_token_budget", "reasoning_budget", "budget_tokens"),
    ),
    "best_of": ("n", "num_return_sequences", "candidate_count", "num_generations"),
}
ALIASES = {alias: name for name, aliases in _OTHER_NAMES.items() for alias in aliases}

_TRUNCATION = "min_p, top_p or top_k"
_REPETITION = "repetition_penalty or dry_multiplier"
_LACKING = {
    _TRUNCATION: (
        *("typical_p", "typical", "typ_p", "tfs", "tfs_z", "top_a", "top_n_sigma", "nsigma"),
        *("epsilon_cutoff", "eta_cutoff", "mirostat", "mirostat_mode", "mirostat_tau"),
        *("mirostat_eta", "min_keep"),
    ),
    _REPETITION: (
        *("no_repeat_ngram_size", "encoder_repetition_penalty", "encoder_rep_pen", "penalty_alpha"),
        *("rep_pen_range", "rep_pen_slope", "rep_pen_decay", "repetition_penalty_range"),
        *("repeat_last_n", "penalize_nl"),
    ),
    "temperature": (
        *("dynatemp", "dynamic_temperature", "dynatemp_range", "dynatemp_exponent"),
        *("dynatemp_low", "dynatemp_high", "min_temp", "max_temp", "temperature_last"),
        *("smoothing_factor", "smoothing_curve", "do_sample"),
    ),
    "best_of": ("num_beams", "use_beam_search", "length_penalty"),
    "logit_bias": (
        *("banned_tokens", "banned_strings", "bad_words", "ban_eos_token", "ignore_eos"),
        *("min_length", "min_tokens", "min_new_tokens"),
    ),
}
# Each with our closest parameter.
UNSUPPORTED = {name: closest for closest, names in _LACKING.items() for name in names}
