"""What vLLM cannot do that the built-in engine can."""

from domain.chat.params import GenerationParams
from domain.deployment.resources import EngineName
from domain.errors import InvalidInput

VLLM_VERSION = "0.35.0"  # the one that Paddock installs, and that the GPU image has
VLLM_MAX_TEMPERATURE = 2


def check_engine_supports(engine: EngineName, params: GenerationParams) -> None:
    """Refuse a sampler that `params` switch on and the engine lacks."""
    if engine == "builtin":
        return
    if params.temperature > VLLM_MAX_TEMPERATURE:
        raise InvalidInput(
            f"generation_params.temperature: vLLM takes at most {VLLM_MAX_TEMPERATURE}."
        )
    for sampler, name in (("DRY", "dry_multiplier"), ("XTC", "xtc_probability")):
        if getattr(params, name):
            raise InvalidInput(
                f"generation_params.{name}: the engine here, vLLM, has no {sampler} sampler.",
                "Set it to 0, or ask the operator for the builtin engine.",
            )
