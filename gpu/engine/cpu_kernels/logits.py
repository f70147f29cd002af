"""What sampling reads from a whole row of logits, in one or two vectorized passes."""

import numpy as np

from gpu.engine.cpu_kernels import Floats, Integers, kernel
from gpu.engine.cpu_kernels.rows import exp, peak

_BLOCK = 64


@kernel()
def log_sum_exp(logits: Floats) -> Floats:
    out = np.empty(len(logits), np.float32)
    for index in range(len(logits)):
        row, total = logits[index], np.float32(0)
        top = peak(row)
        for k in range(len(row)):
            total += exp(row[k] - top)
        out[index] = top + np.log(total)
    return out


@kernel()
def top_tokens(logits: Floats, count: int) -> Integers:
    """The best `count` of each row, best first.

    Most blocks hold nothing better than the worst that is kept, and are passed over whole.
    """
    out = np.zeros((len(logits), count), np.int64)
    for index in range(len(logits)):
        row, tokens, kept = logits[index], out[index], np.full(count, -np.inf, np.float32)
        for start in range(0, len(row), _BLOCK):
            stop = min(start + _BLOCK, len(row))
            if peak(row[start:stop]) <= kept[-1]:
                continue
            for token in range(start, stop):
                if row[token] > kept[-1]:
                    place = count - 1
                    while place and row[token] > kept[place - 1]:
                        kept[place], tokens[place] = kept[place - 1], tokens[place - 1]
                        place -= 1
                    kept[place], tokens[place] = row[token], token
    return out
