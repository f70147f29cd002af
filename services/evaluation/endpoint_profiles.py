"""Measures an endpoint's latency on ordinary conversations, up to its `concurrency`."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

from blocks.chat_endpoint import RetryPolicy
from domain.chat.conversation import Conversation
from domain.deployment.latency import Level
from domain.evaluation.probes import probes
from services.evaluation.profiles import MIN_ROUNDS
from services.runs.run import ActiveRun
from services.serving.chat import reply
from services.serving.endpoints import FlowEndpoint

_NO_RETRIES = RetryPolicy(delays=(), max_wait=0)  # A wait would be measured as latency.


def concurrency_levels(maximum: int) -> list[int]:
    return sorted({*(2**power for power in range(maximum.bit_length())), maximum})


def measure(run: ActiveRun, clients: int, sent_before: int) -> Level:
    """A closed-loop load test. Each level has new conversations, which no prompt cache holds."""
    submission = run.submission
    endpoint = {submission.id: FlowEndpoint(run, _NO_RETRIES)}
    rounds = max(MIN_ROUNDS, math.ceil(run.settings.profile_min_samples / clients))
    ordinary = cycle(probe.conversation for probe in reversed(probes()) if not probe.provoking)
    conversations = list(islice(ordinary, sent_before, sent_before + clients * rounds))

    def latency(conversation: Conversation) -> float:
        sent = time.perf_counter()
        reply(endpoint, submission, conversation)
        return time.perf_counter() - sent

    with ThreadPoolExecutor(clients) as pool:
        began = time.perf_counter()
        latencies = list(pool.map(latency, conversations))
        return Level.of(clients, latencies, time.perf_counter() - began)
