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
from domain.chat.transcript import read_transcript
from domain.deployment.source import TOKENIZER_FILES
from domain.evaluation.preferences import Pair
from domain.evaluation.reward_training import Scores
from gpu.device import compute_dtype, device
from gpu.model.architecture import load_config
from gpu.model.inspection import context_length
from gpu.model.tokenizer import Tokenizer
from gpu.scoring.default_ranker import DefaultRanker
from gpu.scoring.reward import RewardModel

Report = Callable[[str], None]

MAX_TOKENS = GenerationParams().reward_max_token_input  # the same limit as in serving
STATE_FILE = "state.safetensors"
_CHUNK_ROWS = 8  # texts of similar length that are padded into one batch


class Trainer:
    def __init__(self, base: Path, batches: Sequence[Sequence[Pair]], learning_rate: float) -> None:
        torch.manual_seed(0)
        self.reward = RewardModel(base, new_head=True)
        self.step = 0
        self.steps = len(batches)
        self._base = base
        self._batches = batches
        self._learning_rate = learning_rate
        self._optimizer = torch.optim.AdamW(self.reward.model.parameters(), weight_decay=0.01)

    def advance(self) -> float:
        """Train on the next batch and return its loss. Seeding each step makes resuming exact."""
        model = self.reward.model.train()
        batch = self._batches[self.step]
        torch.manual_seed(self.step)
        rows = {
            text: self.reward.encode(*text, MAX_TOKENS) for pair in batch for text in pair.texts
        }
        texts = sorted(rows, key=lambda text: len(rows[text]))
        by_length = [rows[text] for text in texts]
        starts = range(0, len(texts), _CHUNK_ROWS)
        chunks = [by_length[start : start + _CHUNK_ROWS] for start in starts]
        rewards = torch.cat([self.reward.forward(chunk) for chunk in chunks])
        indices = [[texts.index(text) for text in pair.texts] for pair in batch]
        chosen, rejected = torch.tensor(indices).T
        loss = -logsigmoid(rewards[chosen] - rewards[rejected]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

        self.step += 1
        warmup = self.step / (0.1 * self.steps)
        decay = 1 - (self.step - 1) / self.steps
        self._optimizer.param_groups[0]["lr"] = self._learning_rate * min(warmup, decay)
        self._optimizer.step()
        self._optimizer.zero_grad()
        model.eval()
        return loss.item()

    def save_state(self, folder: Path) -> Path:
        tensors = {"step": torch.tensor(self.step)}
        for name, weight in self.reward.model.named_parameters():
            tensors[name] = weight.detach()
            for key, value in self._optimizer.state.get(weight, {}).items():
                tensors[f"{name}/{key}"] = value
        save_file(tensors, folder / STATE_FILE)
        return folder / STATE_FILE

    @torch.no_grad()
    def load_state(self, folder: Path) -> None:
        tensors = load_file(folder / STATE_FILE)
        self.step = int(tensors["step"])
        for name, weight in self.reward.model.named_parameters():
            weight.copy_(tensors[name])
            if f"{name}/step" in tensors:
                state = {"step": tensors[f"{name}/step"].clone()}
                for key in ("exp_avg", "exp_avg_sq"):
                    state[key] = tensors[f"{name}/{key}"].to(weight.device, copy=True)
                self._optimizer.state[weight] = state

    def save_model(self, folder: Path) -> None:
        self.reward.model.save_pretrained(folder)
        for name in TOKENIZER_FILES:
            if (self._base / name).exists():
                shutil.copyfile(self._base / name, folder / name)


def rewards(model: RewardModel, pairs: Iterable[Pair], report: Report) -> Scores:
    def reward(prompt: str, reply: str) -> float:
        return model.rewards([model.encode(prompt, reply, MAX_TOKENS)])[0]

    return _score_pairs(pairs, report, reward)


def default_rewards(encoder: Path, pairs: Iterable[Pair], report: Report) -> Scores:
    ranker = DefaultRanker(encoder)

    def reward(prompt: str, reply: str) -> float:
        return ranker.rewards_for(read_transcript(prompt), [reply])[0]

    return _score_pairs(pairs, report, reward)


@torch.inference_mode()
def likelihoods(folder: Path, pairs: Iterable[Pair], report: Report) -> Scores:
    """Score replies as the log-probability ranker does, but with one model for all."""
    tokenizer = Tokenizer(folder)
    config = load_config(folder)
    options = {"config": config, "dtype": compute_dtype(device()), "use_safetensors": True}
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    model.to(device()).eval()
    limit = min(MAX_TOKENS, context_length(config) or MAX_TOKENS)

    def likelihood(prompt: str, reply: str) -> float:
        if not reply:
            return fallback_score(reply, 0)
        space = " " if prompt.endswith(":") else ""
        reply_ids = tokenizer.encode(space + reply)[: limit - 1]
        length = len(reply_ids)
        prompt_ids = tokenizer.encode_prompt(prompt) or [0]
        ids = prompt_ids[length - limit :] + reply_ids
        logits = model(torch.tensor([ids], device=device()), logits_to_keep=length + 1).logits
        log_probabilities = logits[0, -length - 1 : -1].float().log_softmax(-1)
        return fallback_score(reply, float(log_probabilities[range(length), reply_ids].mean()))

    return _score_pairs(pairs, report, likelihood)


def _score_pairs(
    pairs: Iterable[Pair], report: Report, score: Callable[[str, str], float]
) -> Scores:
    texts = list(dict.fromkeys(text for pair in pairs for text in pair.texts))
    scores = {}
    for number, text in enumerate(texts):
        report(f"{number:,} of {len(texts):,} held-out replies")
        scores[text] = score(*text)
    return scores
