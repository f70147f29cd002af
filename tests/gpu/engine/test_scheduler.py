import math

from domain.deployment.kv_cache import CACHE_TOKENS
from gpu.engine.scheduler import MAX_RUNNING, Scheduler


def queue(budget=CACHE_TOKENS, limit=math.inf, **requests):
    scheduler = Scheduler(budget, limit)
    for name, tokens in requests.items():
        scheduler.add(name, tokens)
    return scheduler


def started(scheduler):
    return list(iter(scheduler.start_next, None))


def test_requests_start_in_order_until_the_budget_is_spent():
    scheduler = queue(a=15_000, b=15_000, c=15_000, d=5000)
    assert started(scheduler) == ["a", "b"]
    scheduler.remove("a")
    assert started(scheduler) == ["c"]


def test_a_larger_budget_holds_more():
    assert started(queue(100_000, a=40_000, b=40_000, c=40_000)) == ["a", "b"]


def test_the_batch_is_limited_however_short_its_requests_are():
    assert len(started(queue(**{f"r{number}": 10 for number in range(40)}))) == MAX_RUNNING


def test_a_request_beyond_the_budget_runs_with_only_short_ones_beside_it():
    scheduler = queue(long=36_864, second=36_864, a=2000, b=2000, c=2000)
    assert started(scheduler) == ["long", "a", "b"]


def test_short_requests_cannot_keep_a_long_one_waiting():
    scheduler = queue(first=10_000, long=36_864, **{f"r{number}": 2000 for number in range(9)})
    assert started(scheduler) == ["first", "r0", "r1"]
    scheduler.remove("first")
    assert started(scheduler) == ["long"]


def test_a_limit_holds_even_below_the_planned_cache():
    scheduler = queue(10_000, 10_000, a=6000, b=6000, c=2000, d=2000, e=2000)
    assert started(scheduler) == ["a", "c", "d"]


def test_a_request_beyond_the_limit_runs_alone_and_is_not_overtaken():
    scheduler = queue(10_000, 10_000, first=1000, long=12_000, short=1000)
    assert started(scheduler) == ["first"]
    scheduler.remove("first")
    assert started(scheduler) == ["long"]
