"""Gets the engine ready when the platform starts."""

import os
import shutil
from collections.abc import Callable

from blocks.host import machine, vllm_environment
from blocks.settings import Settings
from domain.deployment.engines import VLLM_VERSION
from domain.errors import Conflict
from paddock.local import engine_choice


def set_up_engine(
    settings: Settings, report: Callable[[str], None], notice: Callable[[str], None]
) -> dict[str, str]:
    """Choose the engine, and install it if need be. Returns variables for all child processes."""
    engine_choice.check_gpus()
    engine, warning = engine_choice.choose_engine(settings, migrate=True)
    if warning:
        notice(warning)
    variables: dict[str, str] = {"PADDOCK_ENGINE": engine}
    if machine.gpus():  # CUDA's own order differs from the slots'.
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(machine.gpus())
    if engine == "builtin":
        return variables
    engine_choice.check_vllm_can_run()
    if shutil.which("vllm"):
        return variables
    home = settings.home
    if not vllm_environment.is_installed(home):
        notice(
            f"Installing vLLM {VLLM_VERSION} into {home / vllm_environment.FOLDER}. "
            f"This downloads several GB, once. {engine_choice.USE_BUILTIN}"
        )
        vllm_environment.install(home, lambda detail: report(f"Installing vLLM: {detail}"))
    # Last, so that its `python` and `pip` hide no others.
    folders = [*os.get_exec_path(), str(vllm_environment.bin_folder(home))]
    return variables | {"PATH": os.pathsep.join(folders)}


def refuse_while_installing(settings: Settings) -> None:
    if vllm_environment.is_being_installed(settings.home):
        raise Conflict(
            f"A platform is starting in {settings.home}, and is still installing vLLM.",
            "Wait until it is up.",
        ) from None
