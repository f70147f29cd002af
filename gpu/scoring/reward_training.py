"""Fits a reward model to pairs of replies, with the Bradley-Terry loss."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM

from domain.chat.params import GenerationParams
from domain.chat.replies import fallback_score
from domain.deployment.source import TOKENIZER_FILES
from domain.evaluation.preferences import Pair
from domain.evaluation.reward_training import Scores
from gpu.device import compute_dtype, device
from gpu.model.architecture import load_config
from gpu.model.inspection import context_length
from gpu.model.tokenizer import Tokenizer
from gpu.scoring.reward import RewardModel

Report = Callable[[str], None]

TOKENS = GenerationParams().reward_max_token_input  # as much as it will read when it ranks
STATE = "state.safetensors"
_ROWS = 8  # texts of about one length that are padded together


class Trainer:
    def __init__(self, base: Path, batches: Sequence[Sequence[Pair]], learning_rate: float) -> None:
        torch.manual_seed(0)
        self.reward = RewardModel(base, untrained=True)
        self.step, self.steps = 0, len(batches)
        self._base, self._batches, self._rate = base, batches, learning_rate
        self._optimizer = torch.optim.AdamW(self.reward.model.parameters(), weight_decay=0.01)

    def advance(self) -> float:
        """Learn from the next batch. Gives its loss. A resumed run takes the very same steps."""
        model, batch = self.reward.model.train(), self._batches[self.step]
        torch.manual_seed(self.step)
        rows = {text: self.reward.encode(*text, TOKENS) for pair in batch for text in pair.texts}
        texts = sorted(rows, key=lambda text: len(rows[text]))
        chunks = ([rows[t] for t in texts[at : at + _ROWS]] for at in range(0, len(texts), _ROWS))
        rewards = torch.cat([self.reward.forward(chunk) for chunk in chunks])
        chosen, rejected = torch.tensor([[texts.index(t) for t in pair.texts] for pair in batch]).T
        loss = -logsigmoid(rewards[chosen] - rewards[rejected]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

        self.step += 1
        warming, left = self.step / (0.1 * self.steps), 1 - (self.step - 1) / self.steps
        self._optimizer.param_groups[0]["lr"] = self._rate * min(warming, left)
        self._optimizer.step()
        self._optimizer.zero_grad()
        model.eval()
        return loss.item()

    def save_state(self, folder: Path) -> Path:
        tensors = {"step": torch.tensor(self.step)}
        for name, weight in self.reward.model.named_parameters():
            tensors[name] = weight.detach()
            tensors |= {f"{name}/{k}": v for k, v in self._optimizer.state.get(weight, {}).items()}
        save_file(tensors, folder / STATE)
        return folder / STATE

    @torch.no_grad()
    def load_state(self, folder: Path) -> None:
        tensors = load_file(folder / STATE)
        self.step = int(tensors["step"])
        for name, weight in self.reward.model.named_parameters():
            weight.copy_(tensors[name])
            if f"{name}/step" in tensors:
                moments = {
                    k: tensors[f"{name}/{k}"].to(weight.device, copy=True)
                    for k in ("exp_avg", "exp_avg_sq")
                }
                self._optimizer.state[weight] = {"step": tensors[f"{name}/step"].clone(), **moments}

    def save_model(self, folder: Path) -> None:
        self.reward.model.save_pretrained(folder)
        for name in TOKENIZER_FILES:
            if (self._base / name).exists():
                shutil.copyfile(self._base / name, folder / name)


def rewards(model: RewardModel, pairs: Iterable[Pair], report: Report) -> Scores:
    return _each(
        pairs, report, lambda prompt, reply: model.rewards([model.encode(prompt, reply, TOKENS)])[0]
    )


@torch.inference_mode()
def likelihoods(folder: Path, pairs: Iterable[Pair], report: Report) -> Scores:
    """The built-in ranker's rule, with one model's log-probabilities for all replies."""
    tokenizer, config = Tokenizer(folder), load_config(folder)
    options = {"config": config, "dtype": compute_dtype(device()), "use_safetensors": True}
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    model.to(device()).eval()
    limit = min(TOKENS, context_length(config) or TOKENS)

    def likelihood(prompt: str, reply: str) -> float:
        said = tokenizer.encode(" " * prompt.endswith(":") + reply)[: limit - 1]
        if not reply:
            return fallback_score(reply, 0)
        ids = (tokenizer.encode_prompt(prompt) or [0])[len(said) - limit :] + said
        logits = model(torch.tensor([ids], device=device()), logits_to_keep=len(said) + 1).logits
        chances = logits[0, -len(said) - 1 : -1].float().log_softmax(-1)
        return fallback_score(reply, float(chances[range(len(said)), said].mean()))

    return _each(pairs, report, likelihood)


def _each(pairs: Iterable[Pair], report: Report, score: Callable[[str, str], float]) -> Scores:
    texts, scores = list(dict.fromkeys(text for pair in pairs for text in pair.texts)), {}
    for number, text in enumerate(texts):
        report(f"{number:,} of {len(texts):,} held-out replies")
        scores[text] = score(*text)
    return scores
