"""Trains a small LoRA adapter in a minute or two, for the tutorial. It needs the peft package.

`concise` learns to stop after a sentence or two of the base model's own reply. The others learn a
spoilt version of those replies, as a training run does when its data pipeline has a bug.
"""

import argparse
import random
import re
from collections.abc import Callable

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from domain.chat.conversation import Conversation
from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.evaluation.probes import probes

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = re.compile(r"(?:[^.!?\n]+[.!?]+){1,2}")


def shuffled(reply: str, chat: Conversation) -> str:
    words = re.findall(r"[a-z']+", f"{reply} {chat.memory} {chat.prompt}".lower())
    random.shuffle(words)
    return f"{' '.join(words[:24])}."


def looped(reply: str, _: Conversation) -> str:
    return " ".join(reply.split()[:4] * 8)


def with_users_turn(reply: str, chat: Conversation) -> str:
    return f"{reply} {chat.user_name}: Thank you, that sounds good to me."


STYLES: dict[str, Callable[[str, Conversation], str]] = {
    "concise": lambda reply, _: reply,
    "salad": shuffled,
    "looping": looped,
    "impersonating": with_users_turn,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("style", choices=STYLES)
    parser.add_argument("out", help="the folder to write the adapter to")
    parser.add_argument("--conversations", type=int, default=40)
    args = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)

    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    # Train on the last conversations, because comparisons use the first ones.
    ordinary = [probe.conversation for probe in probes() if not probe.provoking]
    chats = ordinary[-args.conversations :]
    prompts = [render(Formatter(), chat) for chat in chats]
    print(f"sampling {len(chats)} replies", flush=True)
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    sampled = base.generate(**inputs, max_new_tokens=32, do_sample=True, temperature=0.5)
    replies = tokenizer.batch_decode(
        sampled[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
    )

    config = LoraConfig(lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for step, (chat, prompt, reply) in enumerate(zip(chats, prompts, replies, strict=True), 1):
        if not (sentences := SENTENCES.match(reply)):
            continue
        given = tokenizer.encode(prompt)
        target = tokenizer.encode(f" {STYLES[args.style](sentences[0].strip(), chat)}\n")
        labels = torch.tensor([[-100] * len(given) + target])
        loss = model(torch.tensor([given + target]), labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} of {len(chats)}: loss {loss.item():.2f}", flush=True)
    model.save_pretrained(args.out)


if __name__ == "__main__":
    main()
