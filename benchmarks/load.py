"""Load-tests a real platform: idle, under many users, short of CPU, or with one slow component."""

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
    options.add_argument("--seconds", type=float, default=300, help="duration of voting and idling")
    options.add_argument("--deployed", type=int, default=300)
    options.add_argument("--imported-votes", type=int, default=1_000_000)
    args = options.parse_args()
    results = Samples()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        folders = tiny_checkpoints(scratch, max(3, args.submissions + 2))
        if set(args.only) - {"crowd"}:
            with running(scratch / "two") as platform:
                first, second = platform.deploy(folders[:2])
                if "idle" in args.only:
                    results |= idle(platform, args.seconds)
                if "stopped" in args.only:
                    results |= interference.with_stopped_replica(platform, first, second)
                if "flood" in args.only:
                    results |= interference.during_flood(platform, args.rounds)
                if "deployed" in args.only:
                    with running(scratch / "many") as many:
                        many.deploy(folders[:2])
                        results |= interference.many_deployed(
                            platform, many, args.deployed, 2 * args.rounds + 1
                        )
                if "busy" in args.only:
                    results |= interference.with_busy_cpu(platform, first, folders[2])
                if "import" in args.only:
                    results |= interference.during_import(platform, first, args.imported_votes)
        if "crowd" in args.only:
            with running(scratch / "crowd") as platform:
                results |= crowd.submissions(platform.client, folders)
                results |= asyncio.run(crowd.voters(platform, args.voters, args.seconds))
    report(results, args.json)
    sys.exit(any(results[name][0] for name in FAULTS if name in results))


if __name__ == "__main__":
    main()
