"""Logs in vLLM's format. tests/real_vllm makes a real one fail."""

import pytest

from gpu.engine.vllm.fatal_error import engine_was_killed, fatal_error


def traceback(*message):
    return ["Traceback (most recent call last):", '  File "a.py", line 1', "    f()", *message]


def logged(level, *lines, process="EngineCore"):
    return [f"({process} pid=7) {level} 01-02 03:04:05 [core.py:9] {line}" for line in lines]


RECOVERED = [
    *logged("WARNING", "Optional library missing", *traceback("ImportError: no deep_gemm")),
    *logged("ERROR", "A request failed", *traceback("ValueError: too long"), process="APIServer"),
]
VAGUE = "RuntimeError: Engine core initialization failed. Failed core proc(s): {}"
FAILED = logged("ERROR", "EngineCore failed to start.", *traceback("KeyError: 'weight'"))
CHAIN = ["", "The above exception was the direct cause of the following exception:", ""]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ([*FAILED, *traceback(VAGUE)], "KeyError: 'weight'"),
        (
            [*FAILED[:2], *logged("INFO", "Waiting", process="APIServer"), *FAILED[2:]],
            "KeyError: 'weight'",
        ),
        (
            [*FAILED, *logged("ERROR", *CHAIN, *traceback("ValueError: bad", "checkpoint"))],
            "ValueError: bad checkpoint",
        ),
        (
            logged(
                "ERROR",
                "EngineCore encountered a fatal error.",
                *traceback("torch.OutOfMemoryError: CUDA out of memory."),
            ),
            "torch.OutOfMemoryError: CUDA out of memory.",
        ),
        (
            traceback(
                "ValidationError: 1 validation error",
                "  Value error, no such dtype [type=value_error, input_value=ArgsKwargs(())]",
                "    For further information visit a page",
                "Exception ignored in atexit callback",
                *traceback("AttributeError: closed"),
            ),
            "ValidationError: 1 validation error Value error, no such dtype",
        ),
        (
            [
                *logged("ERROR", *traceback("ModuleNotFoundError: No module named 'timm'")),
                *traceback("ValueError: Model architectures ['A'] failed to be inspected."),
            ],
            "ModuleNotFoundError: No module named 'timm'",
        ),
        ([*traceback("OSError: no libcuda"), *traceback(VAGUE)], "OSError: no libcuda"),
        (traceback(VAGUE), VAGUE),
        (
            [
                *logged("WARNING", "[shutdown] MPClient: engine core exited unexpectedly"),
                *logged("ERROR", *traceback("EngineDeadError: See above"), process="APIServer"),
                "  warnings.warn('resource_tracker: There appear to be %d '",
            ],
            "Its engine process was killed or crashed, and logged no error.",
        ),
        (["usage: vllm", "vllm: error: unrecognized --x"], "vllm: error: unrecognized --x"),
        (logged("INFO", "Loading weights"), ""),
    ],
)
def test_the_error_that_ended_vllm_is_quoted_not_one_that_it_recovered_from(output, expected):
    assert fatal_error(f"{line}\n" for line in [*RECOVERED, *output]) == expected


def test_a_long_error_is_cut():
    assert len(fatal_error(traceback("ValueError:" + " word" * 1000))) <= 700


def test_an_engine_that_the_kernel_killed_is_told_from_one_that_failed():
    assert engine_was_killed(VAGUE.replace("{}", "{'EngineCore': -9}"))
    assert engine_was_killed(VAGUE)
    assert not engine_was_killed(VAGUE.replace("{}", "{'EngineCore': 1}"))
