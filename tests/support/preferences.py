"""A made-up preference file, for tests that need a training to run and not to learn."""

import json


def preference_file(pairs):
    rows = ({"prompt": f"Say {n}:", "chosen": f" {n}", "rejected": " no"} for n in range(pairs))
    return "\n".join(map(json.dumps, rows))
