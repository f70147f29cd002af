"""Submit a model over HTTP, wait until it is deployed, and send it one message."""

import argparse
import sys
import time
from pathlib import Path

import yaml
from connection import call


def submit(model: str, spec_file: Path) -> str:
    spec = yaml.safe_load(spec_file.read_text())
    record = call("POST", "/models/submit", {**spec, "model_repo": model})
    return str(record["submission_id"])


def wait_until_deployed(submission_id: str) -> None:
    record = call("GET", f"/models/{submission_id}")
    while record["status"] == "pending":
        time.sleep(1)
        record = call("GET", f"/models/{submission_id}")
    if record["status"] != "deployed":
        sys.exit(f"Status: {record['status']}. Run `paddock logs {submission_id}` to see why.")


def chat(submission_id: str, message: str) -> None:
    conversation = {
        "bot_name": "Maren",
        "memory": "Maren keeps a lighthouse on a stormy coast.",  # the character's persona
        "chat_history": [{"sender": "user", "message": message}],
    }
    reply = call("POST", f"/models/{submission_id}/chat", conversation)
    print(f"Maren: {reply['model_output']}")
    for candidate in reply["candidates"]:
        print(f"  candidate with score {candidate['score']:.2f}: {candidate['text']!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face repo, or the absolute path of a folder")
    parser.add_argument("--spec", type=Path, default=Path(__file__).with_name("spec.yaml"))
    parser.add_argument("--message", default="Is the storm getting worse?")
    args = parser.parse_args()

    submission_id = submit(args.model, args.spec)
    print(f"Submitted {submission_id}", flush=True)
    wait_until_deployed(submission_id)
    chat(submission_id, args.message)
    print(f"To remove it, run: paddock teardown {submission_id}")


if __name__ == "__main__":
    main()
