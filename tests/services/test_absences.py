from types import SimpleNamespace

from services.arena.absences import Absences


def test_an_absence_doubles_with_each_failure_in_a_row(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("services.arena.absences.time", clock)
    absences = Absences()
    now = 0
    for seconds in (30, 60, 120, 240, 480, 900, 900):
        assert absences.current() == set()
        assert absences.failed("a") == absences.failed("a") == seconds
        assert absences.current() == {"a"}
        now += seconds
    absences.answered("a")
    assert (absences.failed("a"), absences.failed("b", retry_after=7)) == (30, 7)
