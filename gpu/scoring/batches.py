"""Bounds the activation memory of rankers and classifiers, whatever the requests and their number.

A process runs one batch at a time, of at most `MAX_BATCH_TOKENS` tokens with the padding.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

MAX_BATCH_TOKENS = 4096  # the longest input that a spec can give a reward model
MIN_FILL = 0.8  # Padding costs as much compute as text.

# A thread rather than a lock: requests take turns in order, and cuBLAS keeps a workspace in GPU
# memory for each thread that has used it.
_worker = ThreadPoolExecutor(1, thread_name_prefix="batches")


def split(lengths: Sequence[int], max_tokens: int = MAX_BATCH_TOKENS) -> Iterator[list[int]]:
    """The indices of each batch's rows, which are of similar length. The longest come first."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = lengths[batch[0]] if batch else 0
        if batch and (width * (len(batch) + 1) > max_tokens or lengths[index] < MIN_FILL * width):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def run(forward: Callable[[], Tensor]) -> Tensor:
    """Wait for the turn of this batch. Its result is moved off the GPU before the next starts."""

    @torch.inference_mode()
    def on_worker() -> Tensor:
        return forward().cpu()

    return _worker.submit(on_worker).result()
