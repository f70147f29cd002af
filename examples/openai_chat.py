"""Chat with a deployed submission through OpenAI's Python client."""

import argparse
import sys

import openai

from paddock.client import Client, PaddockError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a submission id or alias, as shown by `paddock list`")
    parser.add_argument("--message", default="Is the storm getting worse?")
    args = parser.parse_args()

    platform = Client()  # only to find the URL and the key
    client = openai.OpenAI(base_url=f"{platform.url}/v1", api_key=platform.key)
    completion = client.chat.completions.create(
        model=args.model,
        messages=[
            {"role": "system", "content": "You keep a lighthouse on a stormy coast."},
            {"role": "user", "content": args.message},
        ],
        temperature=0.7,  # overrides the submission's own value for this request
    )
    print(f"{completion.model}: {completion.choices[0].message.content}")


if __name__ == "__main__":
    try:
        main()
    except (PaddockError, openai.APIError) as error:
        sys.exit(str(error))
