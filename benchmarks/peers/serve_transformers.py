"""Answers requests on stdin with `generate`, in fp32, the fastest on a CPU without bf16."""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def main() -> None:
    torch.set_num_threads(int(sys.argv[2]))
    model: Any = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    for request in map(json.loads, sys.stdin):
        prompt = torch.tensor([request["prompt"]])
        began = time.perf_counter()
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=True,
            top_k=request["top_k"],
            num_return_sequences=request["candidates"],
            min_new_tokens=request["steps"],
            max_new_tokens=request["steps"],
        )
        seconds = time.perf_counter() - began
        reply = output[0, prompt.shape[1] :].tolist()
        print(json.dumps({"seconds": seconds, "reply": reply}), flush=True)


if __name__ == "__main__":
    main()
