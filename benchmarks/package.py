"""How often a package, in transformers, gives the prompt and the greedy reply that were served."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from harness import SMALL, download, note
from platforms import running
from transformers import AutoModelForCausalLM, AutoTokenizer

from domain.chat.conversation import ChatReply, Conversation
from domain.evaluation.probes import probes

SETUPS = [("s0", "default"), ("s0", "chat_template")]


def replay(model: Any, tokenizer: Any, chat: Conversation) -> tuple[str, str]:
    """The prompt and the reply, with nothing but the folder's own settings."""
    messages = [{"role": "system", "content": chat.memory}]
    messages += [{"role": chat.role_of(m), "content": m.message} for m in chat.chat_history]
    inputs = tokenizer.apply_chat_template(
        messages, scene=chat.prompt, **chat.names, add_generation_prompt=True, return_tensors="pt"
    )
    [prompt] = inputs["input_ids"]
    reply = tokenizer.decode(model.generate(**inputs)[0, len(prompt) :], skip_special_tokens=True)
    return tokenizer.decode(prompt), reply.partition("\n")[0].strip()


def agreement(folder: Path, served: dict[Conversation, ChatReply], dtype: str) -> str:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    prompts = replies = 0
    for chat, expected in served.items():
        prompt, reply = replay(model, tokenizer, chat)
        prompts += prompt == expected.model_input
        replies += reply == expected.model_output
        if reply != expected.model_output:
            note(f"served {expected.model_output!r}\nbut got {reply!r}")
    return f"{model.dtype}: {prompts} prompts and {replies} replies of {len(served)} are the same"


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--conversations", type=int, default=20)
    options.add_argument("--dtypes", nargs="+", default=["auto"], help="auto is the package's own")
    args = options.parse_args()
    chats = [probe.conversation for probe in probes() if not probe.provoking][: args.conversations]
    with tempfile.TemporaryDirectory() as scratch, running(Path(scratch, "home")) as platform:
        client = platform.client
        for quantization, formatter in SETUPS:
            record = client.submit(
                download(SMALL),
                quantization=quantization,
                formatter=formatter,
                generation_params={"temperature": 0},
                evaluations=[],
            )
            name = client.wait(record).submission_id
            served = {chat: client.chat(name, chat) for chat in chats}
            folder = client.package(name, Path(scratch, name)).folder
            for dtype in args.dtypes:
                result = agreement(folder, served, dtype)
                print(f"{quantization}, {formatter}, {result}", flush=True)


if __name__ == "__main__":
    main()
