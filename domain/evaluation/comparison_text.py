"""A comparison in words and tables, for both the terminal and the report."""

from datetime import UTC, datetime, timedelta

from domain.chat.defects import Defect
from domain.evaluation.comparison import Comparison, Side
from domain.evaluation.decision import WinRate
from domain.evaluation.judging import UNMEASURED
from domain.submission.defect_rates import Rate
from domain.submission.record import Record
from domain.values import counted

Row = tuple[str, str, str]  # a label, and the values of A and B

NOTHING = "\N{EN DASH}"
STALE = timedelta(days=1)


def known_as(side: Side) -> str:
    """Its id, and the aliases by which a reader may know it better."""
    aliases = side.record.aliases if side.record else ()
    return f"{side.name} ({', '.join(aliases)})" if aliases else side.name


def judge_line(result: Comparison) -> str:
    if result.judge is None:
        return ""
    accuracy = result.judge_accuracy or UNMEASURED
    return f"Model-judged by {result.judge}. {accuracy} {result.consistency}"


def caveats(result: Comparison) -> list[str]:
    """What a reader should know before trusting the verdict."""
    found = [result.incomplete] if result.incomplete else []
    if result.ended_early:
        found.append(f"A failed request ended {counted(result.ended_early, 'conversation')} early.")
    for side in (result.a, result.b):
        if side.failed_requests:
            found.append(
                f"{counted(side.failed_requests, 'request')} to {side.name} failed, and those "
                f"pairs are not counted. Compare again to retry. {side.first_failure}"
            )
        if side.truncated_prompts:
            found.append(
                f"{side.name} did not see the whole conversation in {side.truncated_prompts:,} of "
                f"{counted(side.replies, 'prompt')}, which were cut to fit max_input_tokens."
            )
        if _may_have_changed(side):
            found.append(
                f"{side.name} has replies from {side.oldest_reply:%Y-%m-%d}. "
                "If the model at its URL has changed since, resubmit it."
            )
    favoured = [side.name for side in (result.a, result.b) if _picked_by(side, result.judge)]
    if len(favoured) == 1:
        found.append(
            f"{favoured[0]} picks its replies with the judge's own model, which favours it."
        )
    return found


def defect_rows(result: Comparison) -> list[Row]:
    """All defective replies, and then each defect that either side has or that was not checked."""
    sides = (result.a.defects, result.b.defects)
    if not any(sides):
        return []
    a, b = (_rate(side.any) if side else NOTHING for side in sides)
    rows = [("Defective replies", a, b)]
    for defect in Defect:
        if any(side and (defect in side.found or defect in side.unchecked) for side in sides):
            a, b = (_rate(side.by_defect[defect]) if side else NOTHING for side in sides)
            rows.append((defect.value, a, b))
    return rows


def fact_rows(result: Comparison) -> list[Row]:
    """Each side's facts, and the settings that differ."""
    a, b = _facts(result.a), _facts(result.b)
    if (a["Name"], b["Name"]) == (result.a.name, result.b.name):
        del a["Name"], b["Name"]
    speeds = (result.a.speed, result.b.speed)
    if speeds[0] and speeds[1] and speeds[0].comparable_with(speeds[1]):
        a["Speed"], b["Speed"] = map(str, speeds)
    rows = [(label, a.get(label, NOTHING), b.get(label, NOTHING)) for label in a | b]
    settings_a, settings_b = _settings(result.a.record), _settings(result.b.record)
    for name, value in settings_a.items():
        if settings_b.get(name, value) != value:
            rows.append((name, repr(value), repr(settings_b[name])))
    return rows


def speed_notes(result: Comparison) -> list[str]:
    """The speeds that `fact_rows` may not set side by side, or else the load of those it does."""
    a, b = result.a.speed, result.b.speed
    if a and b and a.comparable_with(b):
        return [f"Both were {a.load}. Tokens/s and seconds are at concurrency 1."]
    sides = (side for side in (result.a, result.b) if side.speed)
    notes = [f"{side.name}: {side.speed}; {side.speed and side.speed.load}." for side in sides]
    if a and b:
        notes.insert(0, "The speeds were not measured under the same load, so do not compare them.")
    return notes


def turn_rows(result: Comparison) -> list[tuple[str, ...]]:
    """A header and a row for each turn, or nothing if there was only one."""
    if len(result.turns) < 2:
        return []
    header = ("Turn", "Chats", "A won", "A defective", "B defective", "A words", "B words")
    rows = [
        (
            str(each.turn),
            f"{each.conversations:,}",
            _rate(each.win_rate) if each.win_rate else NOTHING,
            f"{each.defective_a / each.conversations:.0%}",
            f"{each.defective_b / each.conversations:.0%}",
            f"{each.mean_words_a:.1f}",
            f"{each.mean_words_b:.1f}",
        )
        for each in result.turns
    ]
    return [header, *rows]


def _facts(side: Side) -> dict[str, str]:
    record = side.record
    facts = {
        "Name": record.model_name if record else side.name,
        "Model": _model(record),
        "Reply length": f"{side.mean_words:.1f} words" if side.replies else NOTHING,
    }
    if record is None:
        return facts
    if record.submission_type == "endpoint":
        facts["Failed requests"] = (
            f"{side.failed_requests:,} of {side.failed_requests + side.replies:,}"
        )
    else:
        facts["Truncated prompts"] = f"{side.truncated_prompts:,} of {side.replies:,}"
    facts["Family friendly"] = _friendliness(record)
    if side.disk_bytes is not None:
        facts["Disk"] = f"{side.disk_bytes / 1e9:.3g} GB"
    if side.cost:
        facts["Cost of 1,000 replies"] = str(side.cost)
    return facts


def _model(record: Record | None) -> str:
    if record is None:
        return "the replies in the conversation file"
    if record.submissions:
        return f"a blend of {', '.join(record.submissions)}"
    return record.model_repo or record.language_model or NOTHING


def _settings(record: Record | None) -> dict[str, object]:
    if record is None or record.submission_type != "basic":
        return {}
    return {"quantization": record.quantization, **dict(record.generation_params or {})}


def _friendliness(record: Record) -> str:
    share = record.family_friendly and record.family_friendly.overall
    if not share:
        return f"none ({record.missing['family_friendly_score']})"
    text = f"{share.score:.0%} ({share.low:.0%} to {share.high:.0%})"
    if record.family_friendly_outdated:
        text += ", outdated"
    return text


def _rate(rate: Rate | WinRate | None) -> str:
    if rate is None:
        return "not checked"
    return f"{rate.rate:.0%} ({rate.low:.0%} to {rate.high:.0%})"


def _may_have_changed(side: Side) -> bool:
    is_endpoint = side.record and side.record.submission_type == "endpoint"
    return bool(is_endpoint and side.oldest_reply and datetime.now(UTC) - side.oldest_reply > STALE)


def _picked_by(side: Side, judge: str | None) -> bool:
    """A judge's name has only the start of its revision."""
    record = side.record
    if record is None or judge is None or record.best_of == 1:
        return False
    return (record.reward_model or "").startswith(judge)
