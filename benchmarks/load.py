"""A real platform when it is idle, crowded, short of CPU, or has one part that is slow."""

import asyncio
import sys
import tempfile
from pathlib import Path

import crowd
import interference
from harness import Samples, parser, report
from idle import idle
from platforms import running, tiny_checkpoints

PARTS = ("idle", "stopped", "flood", "deployed", "busy", "import", "crowd")
FAULTS = ("busy_failures", "submissions_unfinished", "foreign_log_lines", "votes_lost")


def main() -> None:
    options = parser(__doc__, PARTS)
    options.add_argument("--submissions", type=int, default=20)
    options.add_argument("--voters", type=int, default=200)
    options.add_argument("--seconds", type=float, default=300, help="of voting, and of idling")
    options.add_argument("--deployed", type=int, default=300)
    options.add_argument("--imported-votes", type=int, default=1_000_000)
    args, found = options.parse_args(), Samples()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        folders = tiny_checkpoints(scratch, max(3, args.submissions + 2))
        if set(args.only) - {"crowd"}:
            with running(scratch / "two") as platform:
                first, second = platform.deploy(folders[:2])
                if "idle" in args.only:
                    found |= idle(platform, args.seconds)
                if "stopped" in args.only:
                    found |= interference.beside_a_stopped_replica(platform, first, second)
                if "flood" in args.only:
                    found |= interference.beside_a_flood(platform, args.rounds)
                if "deployed" in args.only:
                    with running(scratch / "many") as many:
                        many.deploy(folders[:2])
                        found |= interference.many_deployed(
                            platform, many, args.deployed, 2 * args.rounds + 1
                        )
                if "busy" in args.only:
                    found |= interference.beside_busy_loops(platform, first, folders[2])
                if "import" in args.only:
                    found |= interference.during_import(platform, first, args.imported_votes)
        if "crowd" in args.only:
            with running(scratch / "crowd") as platform:
                found |= crowd.submissions(platform.client, folders)
                found |= asyncio.run(crowd.voters(platform, args.voters, args.seconds))
    report(found, args.json)
    sys.exit(any(found[name][0] for name in FAULTS if name in found))


if __name__ == "__main__":
    main()
