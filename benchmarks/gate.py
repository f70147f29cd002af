"""How often `paddock compare --fail-if-worse` stops a model that is no worse, with no judge set.

Each trial samples one model twice, with different seeds, on conversations of its own: once through
the chat route into a log, and once in `paddock compare ID logged`.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import PADDOCK, SMALL, note, parser
from platforms import Platform, running

from domain.chat.conversation import ChatRequest, Conversation
from domain.evaluation.probes import ProbeSet

# With best_of above 1, the judge would also pick the replies.
SPEC = {"model_repo": SMALL, "generation_params": {"best_of": 1}, "evaluations": []}


def trial(platform: Platform, name: str, chats: Sequence[Conversation], folder: Path) -> int:
    def logged(chat: Conversation) -> str:
        request = ChatRequest(**dict(chat), seed=random.getrandbits(48))
        reply = platform.client.chat(name, request).model_output
        return chat.followed_by(chat.bot_name, reply).model_dump_json()

    with ThreadPoolExecutor(8) as pool:
        log = "\n".join(pool.map(logged, chats))
    done = subprocess.run(
        [PADDOCK, "compare", name, "logged", "--conversations", "-", "--fail-if-worse", "--json"],
        input=log,
        env=os.environ | {"PADDOCK_HOME": str(platform.settings.home)},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    if not done.stdout:
        sys.exit(done.stderr)
    note(f"exit {done.returncode}: {json.loads(done.stdout)['reason']}")
    return done.returncode


def main() -> None:
    options = parser(__doc__)
    options.set_defaults(rounds=20)
    options.add_argument("--conversations", type=int, default=20, help="in each trial")
    args = options.parse_args()
    chats = [probe.conversation for probe in ProbeSet.built_in().probes if not probe.provoking]
    size = args.conversations
    if args.rounds * size > len(chats):
        sys.exit(f"There are only {len(chats)} conversations to share among the trials.")
    random.shuffle(chats)
    with tempfile.TemporaryDirectory() as folder, running(Path(folder, "home")) as platform:
        name = platform.client.wait(platform.client.submit(SPEC).submission_id).submission_id
        groups = (chats[n * size : (n + 1) * size] for n in range(args.rounds))
        codes = Counter(trial(platform, name, group, Path(folder)) for group in groups)
    if args.json:
        print(json.dumps({"trials_by_exit_code": codes}))
    else:
        print(f"The gate passed {codes[0]} of {args.rounds} trials of {size} conversations.")


if __name__ == "__main__":
    main()
