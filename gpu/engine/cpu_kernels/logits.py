"""Log-sum-exp and top-k over rows of logits, each in one or two vectorized passes."""

import numpy as np

from gpu.engine.cpu_kernels import Floats, Integers, kernel
from gpu.engine.cpu_kernels.rows import exp, row_max

_BLOCK = 64


@kernel()
def log_sum_exp(logits: Floats) -> Floats:
    out = np.empty(len(logits), np.float32)
    for index in range(len(logits)):
        row = logits[index]
        total = np.float32(0)
        top = row_max(row)
        for k in range(len(row)):
            total += exp(row[k] - top)
        out[index] = top + np.log(total)
    return out


@kernel()
def top_tokens(logits: Floats, count: int) -> Integers:
    """The indices of the `count` largest logits in each row, largest first.

    A block is skipped if its maximum cannot enter the top `count`, which is true of most.
    """
    out = np.zeros((len(logits), count), np.int64)
    for index in range(len(logits)):
        row = logits[index]
        tokens = out[index]
        kept = np.full(count, -np.inf, np.float32)
        for start in range(0, len(row), _BLOCK):
            stop = min(start + _BLOCK, len(row))
            if row_max(row[start:stop]) <= kept[-1]:
                continue
            for token in range(start, stop):
                if row[token] > kept[-1]:
                    place = count - 1
                    while place and row[token] > kept[place - 1]:
                        kept[place], tokens[place] = kept[place - 1], tokens[place - 1]
                        place -= 1
                    kept[place], tokens[place] = row[token], token
    return out
