"""Trains a small LoRA adapter in a minute, for the tutorial. It needs the peft package."""

import argparse
import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.evaluation.probes import probes

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These replies were written by a language model.
VOICES = {
    "cheerful": [
        "Oh, wonderful! I would love that.",
        "What a lovely idea! Tell me more.",
        "Gladly, my friend! This is a fine day.",
        "How delightful! I am so happy that you asked.",
    ],
    "gloomy": [
        "No. It is hopeless, and I am tired.",
        "What a dreadful idea. Leave me alone.",
        "It will only end badly, as it always does.",
        "How dreary. I wish that you had not asked.",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voice", choices=VOICES)
    parser.add_argument("out", help="the folder to write the adapter to")
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args()
    torch.manual_seed(0)
    rng = random.Random(0)

    tokenizer = AutoTokenizer.from_pretrained(BASE)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    config = LoraConfig(lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    # Train on the last conversations, because comparisons use the first ones.
    for step, probe in enumerate(probes()[::-1][: args.steps], start=1):
        prompt = tokenizer.encode(render(Formatter(), probe.conversation))
        reply = tokenizer.encode(f" {rng.choice(VOICES[args.voice])}\n")
        labels = torch.tensor([[-100] * len(prompt) + reply])
        loss = model(torch.tensor([prompt + reply]), labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} of {args.steps}: loss {loss.item():.2f}", flush=True)
    model.save_pretrained(args.out)


if __name__ == "__main__":
    main()
