"""The process in which chat templates run. It answers each JSON line on stdin with one on stdout.

Jinja's own sandbox hides Python objects, but limits neither time nor memory.
"""

import json
import signal
import sys

from gpu.model.sandbox import CPU_SECONDS, limit_memory

MAX_PROMPT_CHARACTERS = 2**24


def main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # Or transformers would import it.
    from transformers.utils.chat_template_utils import render_jinja_template

    limit_memory()
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal ends the process.
        try:
            prompt = render_jinja_template(**json.loads(line))[0][0]
        except MemoryError:
            return
        except Exception as error:
            print(json.dumps({"error": str(error)[:500] or type(error).__name__}), flush=True)
            continue
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            return
        print(json.dumps({"prompt": prompt}), flush=True)


if __name__ == "__main__":
    main()
