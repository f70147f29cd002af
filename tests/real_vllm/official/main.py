"""Runs in the official wheel's environment, and answers one JSON line of stdin with one of stdout.

usage: main.py COMPUTE_CAPABILITY

vLLM is imported once, and each question gets a fork, since loading a model leaves state behind.
"""

import gc
import json
import os
import sys
import traceback

from mock_gpu import mock_gpu


def answer(ask, arguments):
    try:
        return {"answer": ask(**arguments)}
    except BaseException as error:  # Its parser raises SystemExit.
        return {"error": f"{type(error).__name__}: {error}\n{traceback.format_exc()}"}


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout.
    mock_gpu(int(sys.argv[1]))
    import questions

    gc.freeze()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        if os.fork() == 0:
            result = answer(getattr(questions, name), arguments)
            print(json.dumps(result, default=str), file=answers, flush=True)
            os._exit(0)
        if status := os.wait()[1]:
            print(
                json.dumps({"error": f"It ended with status {status}."}), file=answers, flush=True
            )


main()
