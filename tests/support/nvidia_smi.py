"""A stand-in for `nvidia-smi --query-gpu`, with the real one's messages and exit codes."""

import json
import sys
from pathlib import Path

L40S = {"name": "NVIDIA L40S", "compute_cap": "8.9", "memory.total": 46068}
RTX_3090 = {"name": "NVIDIA GeForce RTX 3090", "compute_cap": "8.6", "memory.total": 24576}
T4 = {"name": "Tesla T4", "compute_cap": "7.5", "memory.total": 15360}
V100 = {"name": "Tesla V100-SXM2-32GB", "compute_cap": "7.0", "memory.total": 32768}
GB10 = {"name": "NVIDIA GB10", "compute_cap": "12.1", "memory.total": "[N/A]"}

FAULTS = {
    "mismatch": (
        18,
        "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 580.95",
    ),
    "not loaded": (
        9,
        "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver. "
        "Make sure that the latest NVIDIA driver is installed and running.\n",
    ),
    "no devices": (6, "No devices were found"),
}


def uuid(index):
    return f"GPU-{index}b1f0c52-7a3e-4d19-9c60-2f5e8a7d41b3"


def install(folder, *gpus, driver="580.95.05", fault=None):
    """Write the program into `folder`, which the caller puts on the PATH."""
    folder.mkdir(exist_ok=True)
    rows = [
        gpu | {"index": index, "uuid": uuid(index), "driver_version": driver}
        for index, gpu in enumerate(gpus)
    ]
    (folder / "nvidia-smi.json").write_text(json.dumps([rows, driver, fault]))
    program = folder / "nvidia-smi"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "$0.json" "$@"\n')
    program.chmod(0o755)
    return folder


def main(state, *arguments):
    """Like the real one, it ignores CUDA_VISIBLE_DEVICES, and prints its errors to stdout."""
    rows, driver, fault = json.loads(Path(state).read_text())
    if fault:
        return FAULTS[fault]
    options = dict(argument.split("=") for argument in arguments)
    fields = options["--query-gpu"].split(",")
    for field in fields:
        if field not in rows[0] or (field == "compute_cap" and int(driver[:3]) < 510):
            return 2, f'Field "{field}" is not a valid field to query.\n'
    formats = options["--format"].split(",")
    unit = "" if "nounits" in formats else " MiB"
    lines = [] if "noheader" in formats else [", ".join(fields)]
    for row in rows:
        if isinstance(row["memory.total"], int):
            row["memory.total"] = f"{row['memory.total']}{unit}"
        lines.append(", ".join(str(row[field]) for field in fields))
    return 0, "\n".join(lines)


if __name__ == "__main__":
    code, output = main(*sys.argv[1:])
    print(output)
    sys.exit(code)
