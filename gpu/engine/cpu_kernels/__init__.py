"""CPU kernels, which Numba compiles on first use and then caches. No compiler is needed."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])
Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

# Every fast-math flag except those that assume no value is infinite or NaN.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz", "afn"}


def available() -> bool:
    features = get_host_cpu_features()
    engines = torch.backends.quantized.supported_engines
    return all(features.get(name) for name in ("avx2", "fma", "f16c")) and "fbgemm" in engines


# Share torch's OpenMP thread pool: two pools would compete for the cores while they spin.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]


def kernel(parallel: bool = False) -> Callable[[F], F]:
    options: Any = {"nogil": True, "cache": True, "fastmath": _FAST_MATH, "error_model": "numpy"}
    return cast(Callable[[F], F], numba.njit(parallel=parallel, **options))
