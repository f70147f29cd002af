"""Submit a model with Paddock's client, wait until it is deployed, and send it one message."""

import argparse
import sys
from pathlib import Path

import yaml

from paddock.client import Client, PaddockError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face repo, or the absolute path of a folder")
    parser.add_argument("--spec", type=Path, default=Path(__file__).with_name("spec.yaml"))
    parser.add_argument("--message", default="Is the storm getting worse?")
    args = parser.parse_args()

    client = Client()
    record = client.submit(yaml.safe_load(args.spec.read_text()), model_repo=args.model)
    print(f"Submitted {record.submission_id}", flush=True)
    client.wait(record)

    persona = "Maren keeps a lighthouse on a stormy coast."
    reply = client.chat(record.submission_id, args.message, bot_name="Maren", memory=persona)
    print(f"Maren: {reply.model_output}")
    for candidate in reply.candidates:
        print(f"  candidate with score {candidate.score:.2f}: {candidate.text!r}")
    print(f"To remove it, run: paddock teardown {record.submission_id}")


if __name__ == "__main__":
    try:
        main()
    except PaddockError as error:
        sys.exit(str(error))
