"""Reads a language model's hidden states for signs of word salad and of unfinished sentences."""

from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import torch
from safetensors.torch import load
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers import AutoModel

from domain.chat.defects.fluency import Fluency
from gpu.device import device
from gpu.model.architecture import load_config
from gpu.model.tokenizer import Tokenizer

Report = Callable[[str], None]
Row = tuple[int, ...]

WEIGHTS = files("gpu") / "data" / "fluency.safetensors"
LAYERS = (12, 16)  # Later layers, and the output layer, cost more and add little.
PREFIX = "B:"  # as in the transcript of a chat
MAX_TOKENS = 128  # from the end, since a reply that breaks down does not recover
BATCH_TOKENS = 512
FEATURES = 576 * len(LAYERS)
HIDDEN = 64


class StateReader:
    """Gives a vector for each token of a text, from the model's first layers."""

    def __init__(self, folder: Path, on_cpu: bool = False) -> None:
        self.tokenizer = Tokenizer(folder)
        config = load_config(folder)
        config.num_hidden_layers = max(LAYERS)
        model = AutoModel.from_pretrained(folder, config=config, dtype=torch.float32)
        self._model = model.to(device(on_cpu)).eval()
        self._prefix = self.tokenizer.encode(PREFIX)

    def tokens(self, text: str) -> Row:
        return tuple(self.tokenizer.encode(f" {text}")[-MAX_TOKENS:])

    def states(self, rows: Sequence[Row], report: Report) -> Iterator[tuple[Row, Tensor]]:
        """Each distinct row, with its vectors. Rows of similar length are batched together."""
        distinct = sorted(dict.fromkeys(rows), key=len, reverse=True)
        done = 0
        while done < len(distinct):
            report(f"{done} of {len(distinct)} replies")
            batch = distinct[done : done + BATCH_TOKENS // len(distinct[done])]
            for row, padded in zip(batch, self._forward(batch), strict=True):
                yield row, padded[: len(row)]
            done += len(batch)

    @torch.no_grad()
    def _forward(self, batch: Sequence[Row]) -> Tensor:
        # Attention is causal, so padding at the end needs no mask.
        width = len(batch[0])
        padded = [[*self._prefix, *row, *[0] * (width - len(row))] for row in batch]
        ids = torch.tensor(padded, device=self._model.device)
        states = self._model(ids, use_cache=False, output_hidden_states=True).hidden_states
        chosen = [states[layer][:, -width:] for layer in LAYERS]
        return torch.cat([rms_norm(each, each.shape[-1:]) for each in chosen], dim=-1).cpu()


class FluencyHeads(nn.Module):
    """Two small classifiers of a token's vector. Each gives log-odds."""

    def __init__(self) -> None:
        super().__init__()
        self.salad = _head()
        self.unfinished = _head()


def _head() -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm1d(FEATURES, affine=False),
        nn.Dropout(0.2),
        nn.Linear(FEATURES, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, 1),
        nn.Flatten(0),
    )


class FluencyModel:
    def __init__(self, folder: Path, on_cpu: bool = False) -> None:
        self._reader = StateReader(folder, on_cpu)
        self._heads = FluencyHeads().eval()
        self._heads.load_state_dict(load(WEIGHTS.read_bytes()))

    @torch.no_grad()
    def measure(self, texts: Sequence[str], report: Report) -> list[Fluency]:
        rows = [self._reader.tokens(text) for text in texts]
        measured = {
            row: Fluency(
                salad=self._heads.salad(states[1:]).tolist(),  # One token has no order.
                unfinished=float(self._heads.unfinished(states[-1:])),
            )
            for row, states in self._reader.states(rows, report)
        }
        return [measured[row] for row in rows]
