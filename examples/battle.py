"""Open a blind battle between two deployed submissions, and vote on it."""

import argparse
import sys

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from paddock.client import Client, PaddockError, Unavailable

# The platform answers 503 while the replicas wake.
patiently = retry(
    retry=retry_if_exception_type(Unavailable),
    wait=wait_fixed(2),
    stop=stop_after_delay(600),
    reraise=True,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--message", default="Is the storm getting worse?")
    parser.add_argument("--user-id", default="example-user", help="the voter's id in your app")
    args = parser.parse_args()

    # The platform picks the two submissions, and reveals them only after the vote.
    request = {
        "user_id": args.user_id,
        "bot_name": "Maren",
        "memory": "Maren keeps a lighthouse on a stormy coast.",
        "chat_history": [{"sender": "user", "message": args.message}],
    }
    client = Client()
    battle = patiently(client.call)("POST", "/battles", request)
    print(f"a: {battle['reply_a']}")
    print(f"b: {battle['reply_b']}")

    vote = input("Your vote (a, b, tie or both_bad): ").strip()
    result = client.call("POST", f"/battles/{battle['battle_id']}/vote", {"vote": vote})
    print(f"Recorded vote: {result['vote']}")
    print(f"a was {result['submission_a']}")
    print(f"b was {result['submission_b']}")


if __name__ == "__main__":
    try:
        main()
    except PaddockError as error:
        sys.exit(str(error))
