"""Which NVIDIA GPUs a process should see, by `nvidia-smi`, and why it might not use them."""

import re
from collections.abc import Callable, Mapping, Sequence
from subprocess import CompletedProcess, TimeoutExpired
from typing import NamedTuple

from domain.errors import PaddockError

QUERY = (
    "nvidia-smi",
    "--query-gpu=index,uuid,driver_version,compute_cap,memory.total,name",
    "--format=csv,noheader,nounits",
)
TIMEOUT_SECONDS = 30
MIN_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
USE_CPU = 'To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".'
_ROW = re.compile(r"^(\d+), (GPU-\S+), (\d+[\d.]*), ([^,]+), ([^,]+), (.+)$", re.MULTILINE)
_END_OF_LIST = ("", "-1", "NoDevFiles")  # The last is Slurm's, for a job without a GPU.


class Gpu(NamedTuple):
    id: str  # its value for `CUDA_VISIBLE_DEVICES`
    name: str
    driver: str
    capability: float | None
    memory: int | None  # bytes; unknown for a MIG instance, or if it is the machine's own

    def driver_runs(self, cuda: int) -> bool:
        return int(self.driver.partition(".")[0]) >= MIN_DRIVERS.get(cuda, 0)


def visible_gpus(
    environment: Mapping[str, str], run: Callable[..., "CompletedProcess[str]"]
) -> list[Gpu]:
    """`run` is `subprocess.run`. A driver that is installed but does not work is an error."""
    chosen = _chosen(environment)
    if chosen == []:
        return []
    try:
        found = _query(run)
    except PaddockError:
        # With CDI, containers that do have a GPU say "void" too, so `nvidia-smi` is still asked.
        if environment.get("NVIDIA_VISIBLE_DEVICES") in ("void", "none"):
            return []
        raise
    if chosen is None or not found:
        return list(found.values())
    return [_find(name, found) for name in chosen]


def check_none_assigned(environment: Mapping[str, str]) -> None:
    """For a process that sees no GPU: fail if its container was given one."""
    assigned = environment.get("NVIDIA_VISIBLE_DEVICES", "")
    # "all" is the default of CUDA images, wherever they run.
    if assigned not in ("", "void", "none", "all") and _chosen(environment) != []:
        raise PaddockError(
            f"This container was given the GPU {assigned}, but has no working NVIDIA driver.",
            "Check the node's driver, and that the container uses NVIDIA's runtime "
            f"(runtimeClassName). {USE_CPU}",
        )


def why_unusable(gpu: Gpu, torch_version: str, cuda: str | None, reason: str) -> PaddockError:
    """Explain why a torch that was built for the CUDA version `cuda` does not find `gpu`."""
    if cuda is None:
        return PaddockError(
            f"torch {torch_version} is a build without CUDA, so it cannot use the {gpu.name}.",
            "Install the CUDA build: `pip uninstall torch`, then "
            f"`pip install torch==={torch_version.partition('+')[0]}`. {USE_CPU}",
        )
    major = int(cuda.partition(".")[0])
    if not gpu.driver_runs(major):
        return PaddockError(
            f"The NVIDIA driver is {gpu.driver}, and torch's CUDA {cuda} needs "
            f"{MIN_DRIVERS[major]} or later.",
            f"Upgrade the driver. {USE_CPU}",
        )
    return PaddockError(
        f"torch cannot use the {gpu.name}: {reason}",
        f"Reload the NVIDIA driver, or reboot. {USE_CPU}",
    )


def check_kernels(gpu: Gpu, built_for: Sequence[str]) -> None:
    """`built_for` is torch's list of architectures, such as "sm_75"."""
    oldest = min((int(re.sub(r"\D", "", each)) / 10 for each in built_for), default=0)
    if gpu.capability and gpu.capability < oldest:
        raise PaddockError(
            f"The {gpu.name} has compute capability {gpu.capability}, "
            f"and this build of torch needs {oldest} or more.",
            "Name a newer GPU in CUDA_VISIBLE_DEVICES, or install a build of torch for an older "
            f"CUDA. {USE_CPU}",
        )


def _chosen(environment: Mapping[str, str]) -> list[str] | None:
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return None
    names = [*environment["CUDA_VISIBLE_DEVICES"].replace(" ", "").split(","), ""]
    return names[: min(names.index(end) for end in _END_OF_LIST if end in names)]


def _query(run: Callable[..., "CompletedProcess[str]"]) -> dict[str, Gpu]:
    """The machine's GPUs, by index."""
    try:
        done = run(QUERY, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS)
    except FileNotFoundError:
        return {}
    except TimeoutExpired:
        raise _broken(f"it did not answer within {TIMEOUT_SECONDS} s") from None
    except OSError as error:
        raise _broken(str(error.strerror)) from None
    said = (done.stdout + done.stderr).strip()
    if '"compute_cap" is not a valid field' in said:
        raise PaddockError(
            f"The NVIDIA driver is too old: CUDA 13 needs {MIN_DRIVERS[13]} or later.",
            f"Upgrade the driver. {USE_CPU}",
        )
    rows = _ROW.findall(done.stdout)
    if done.returncode or not rows:
        raise _broken(said.partition("\n")[0] or f"exit code {done.returncode}")
    return {
        index: Gpu(
            uuid,
            name.strip(),
            driver,
            float(capability) if capability[0].isdigit() else None,
            int(mebibytes) * 2**20 if mebibytes.isdigit() else None,
        )
        for index, uuid, driver, capability, mebibytes, name in rows
    }


def _broken(said: str) -> PaddockError:
    remedy = "Repair the NVIDIA driver, until `nvidia-smi` lists the GPU."
    if "version mismatch" in said:
        remedy = "The driver was updated while the old one was loaded, so reboot."
    return PaddockError(f"nvidia-smi failed: {said.rstrip('.')}.", f"{remedy} {USE_CPU}")


def _find(name: str, found: Mapping[str, Gpu]) -> Gpu:
    if name.startswith("MIG-"):  # The query lists only whole GPUs.
        return next(iter(found.values()))._replace(id=name, memory=None)
    for index, gpu in found.items():
        if name == index or (name.startswith("GPU-") and gpu.id.startswith(name)):
            return gpu  # with its UUID, since CUDA may number the GPUs in another order
    raise PaddockError(
        f"CUDA_VISIBLE_DEVICES names {name!r}, and this machine's GPUs are {', '.join(found)}.",
        f"Name one of those. {USE_CPU}",
    )
