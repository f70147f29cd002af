"""What SillyTavern and Open WebUI send with their default settings, as read in their source."""

STOP = ["\nAda:", "<|im_end|>"]
BREAKERS = ["\n", ":", '"', "*"]
TOKENS = 6  # They ask for hundreds.

# SillyTavern's text completion, with the preset "Default". Each type adds to or picks from these.
_TEXT = {
    "prompt": "<|im_start|>user\nAny ships?<|im_end|>\n<|im_start|>assistant\nMaren:",
    **dict.fromkeys(("max_tokens", "max_new_tokens"), TOKENS),
    **dict.fromkeys(("stop", "stopping_strings"), STOP),
    **dict.fromkeys(("temperature", "typical_p", "typical", "tfs", "smoothing_curve"), 1),
    **dict.fromkeys(("top_k", "top_a", "frequency_penalty", "presence_penalty", "skew"), 0),
    **dict.fromkeys(("min_tokens", "min_keep", "nsigma", "top_n_sigma", "smoothing_factor"), 0),
    **dict.fromkeys(("dry_multiplier", "dry_penalty_last_n", "xtc_probability"), 0),
    **dict.fromkeys(("mirostat_mode", "max_tokens_second"), 0),
    **dict.fromkeys(("add_bos_token", "skip_special_tokens", "include_reasoning"), True),
    "top_p": 0.95,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "dry_allowed_length": 2,
    "dry_base": 1.75,
    "dry_sequence_breakers": '["\\n",":","\\"","*"]',
    "xtc_threshold": 0.1,
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "adaptive_target": -0.01,
    "adaptive_decay": 0.9,
    "truncation_length": 8192,
    "ban_eos_token": False,
    "custom_token_bans": "",
    "banned_strings": [],
    "api_server": "http://127.0.0.1:8400",
}
_LLAMA_NAMES = {
    **dict.fromkeys(("rep_pen", "repeat_penalty"), 1.1),
    **dict.fromkeys(("rep_pen_range", "repetition_penalty_range", "repeat_last_n", "mirostat"), 0),
    **dict.fromkeys(("n_predict", "num_predict"), TOKENS),
    "num_ctx": 8192,
    "rep_pen_slope": 1,
    "guidance_scale": 1,
    "negative_prompt": "",
    "ignore_eos": False,
}
_OPENAI_NAMES = (
    *("prompt", "max_tokens", "stop", "temperature", "top_p"),
    *("frequency_penalty", "presence_penalty"),
)
_VLLM_NAMES = ("top_k", "min_p", "repetition_penalty", "min_tokens", "skip_special_tokens")
_VLLM = {"n": 1, "ignore_eos": False, "spaces_between_special_tokens": True}
_OOBA = {
    **dict.fromkeys(("min_length", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("num_beams", "length_penalty", "encoder_repetition_penalty"), 1),
    "no_repeat_ngram_size": 0,
    "early_stopping": False,
    "temperature_last": True,
    "do_sample": True,
    "sampler_priority": ["repetition_penalty", "dry", "temperature", "top_k", "top_p", "xtc"],
}
_LLAMA_CPP = {
    "n": 1,
    "samplers": ["penalties", "dry", "top_k", "xtc", "top_p", "min_p", "temperature"],
    "logit_bias": [],
    "grammar": "",
    "cache_prompt": True,
    "dry_sequence_breakers": BREAKERS,
}
_TABBY = {"n": 1, "repetition_decay": 0, "temperature_last": True, "speculative_ngram": False}
_APHRODITE = {
    **dict.fromkeys(("eta_cutoff", "epsilon_cutoff", "no_repeat_ngram_size"), 0),
    "temperature_last": True,
    "early_stopping": False,
    "include_stop_str_in_output": False,
    "custom_token_bans": [],
}

# By API type: where it lists the models, where it posts, and what.
SILLYTAVERN_TEXT = {
    "generic": ("/v1/models", "/v1/completions", {name: _TEXT[name] for name in _OPENAI_NAMES}),
    "vllm": (
        "/v1/models",
        "/v1/completions",
        {name: _TEXT[name] for name in (*_OPENAI_NAMES, *_VLLM_NAMES)} | _VLLM,
    ),
    "ooba": ("/v1/models", "/v1/completions", _TEXT | _LLAMA_NAMES | _OOBA | {"api_type": "ooba"}),
    "llamacpp": (
        "/v1/models",
        "/completion",
        _TEXT | _LLAMA_NAMES | _LLAMA_CPP | {"api_type": "llamacpp"},
    ),
    "tabby": (
        "/v1/model/list",
        "/v1/completions",
        _TEXT | _LLAMA_NAMES | _TABBY | {"api_type": "tabby"},
    ),
    "aphrodite": (
        "/v1/models",
        "/v1/completions",
        _TEXT | _VLLM | _APHRODITE | {"api_type": "aphrodite"},
    ),
}

SILLYTAVERN_CHAT = {
    "messages": [
        {"role": "system", "content": "You write for Maren, in a chat with Ada."},
        {"role": "system", "content": "Maren keeps a lighthouse."},
        {"role": "system", "content": "[Example Chat]"},
        {"role": "system", "content": "Any news?", "name": "example_user"},
        {"role": "system", "content": "None.", "name": "example_assistant"},
        {"role": "system", "content": "[Start a new Chat]"},
        {"role": "assistant", "content": "Mind the step."},
        {"role": "user", "content": "Is the lamp lit?"},
    ],
    "temperature": 1,
    "top_p": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "max_tokens": TOKENS,
}

# From version 0.10, every chat from its page offers built-in tools.
OPEN_WEBUI_CHAT = {
    "messages": [{"role": "user", "content": "Is the lamp lit?"}],
    "tools": [{"type": "function", "function": {"name": "get_current_timestamp"}}],
}
# Titles, tags and follow-ups are each one user message. Only a title has a limit.
OPEN_WEBUI_TASK = {
    "messages": [{"role": "user", "content": '### Task:\nAnswer as { "title": "..." }'}],
    "stream": False,
    "max_tokens": 1000,
}
# Its advanced parameters are sent only once they are switched on.
OPEN_WEBUI_ADVANCED = {
    "seed": 0,
    "temperature": 0.8,
    "top_k": 40,
    "num_ctx": 2048,
    "logit_bias": "",
    "reasoning_effort": "medium",
    "mirostat": 0,
    "mirostat_eta": 0.1,
    "mirostat_tau": 5.0,
    "tfs_z": 1,
    "repeat_last_n": 64,
    "num_thread": 2,
}
