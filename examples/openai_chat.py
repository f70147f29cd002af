"""Chat with a deployed submission through OpenAI's Python client."""

import argparse
import sys

import openai
from connection import find_platform


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a submission id, as shown by `paddock list`")
    parser.add_argument("--message", default="Is the storm getting worse?")
    args = parser.parse_args()

    url, key = find_platform()
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key)
    try:
        completion = client.chat.completions.create(
            model=args.model,
            messages=[
                {"role": "system", "content": "You keep a lighthouse on a stormy coast."},
                {"role": "user", "content": args.message},
            ],
            temperature=0.7,  # overrides the submission's own value for this request
        )
    except openai.APIError as error:
        sys.exit(error.message)
    print(f"{completion.model}: {completion.choices[0].message.content}")


if __name__ == "__main__":
    main()
