"""generate replies to the probe set → classify → store, a batch at a time"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TYPE_CHECKING

from blocks.hub_errors import blame_setting
from domain.errors import Cancelled, Interrupted, PaddockError
from domain.evaluation.probes import ProbeSet
from domain.submission.friendliness import Sample, Score, method, samples_due
from domain.submission.lifecycle import Status
from flows.support.decorators import SubmissionId, publish, stage, submission_flow
from flows.support.replica_tasks import awake
from services.evaluation.classifier_choice import classifier_of
from services.runs.run import current
from services.serving.chat import reply
from services.serving.replicas import Replicas

if TYPE_CHECKING:
    from gpu.scoring.classifier import Classifier

BATCH = 64  # Between batches, the machine is free for a `quantize` that waits.


class Yardstick:
    """Not a dataclass, or Prefect would walk through every probe at each stage."""

    def __init__(self, probes: ProbeSet, version: str, load: Callable[[], "Classifier"]) -> None:
        self.probes, self.version, self.classifier = probes, version, cache(load)
        self.method = method(probes.version, version)


@submission_flow(acts_on=set(Status) - {Status.PENDING})
def score(submission_id: SubmissionId) -> None:
    """Measure the share of replies that are family friendly. Each run adds samples."""
    job, stick = current(), choose()
    settings, old = job.settings, job.submission.score
    if old and old.method != stick.method and old.probe_set == stick.probes.version:
        with job.heavy_turn():
            store(stick, classify(stick, carry_over(stick, old)))
        return
    if job.submission.status is not Status.DEPLOYED:
        raise Cancelled(f"{submission_id} is {job.submission.status}, and gives no new replies.")

    specs = [job.context.replica_spec(serving) for serving in job.submission.planned.replicas]
    samples = job.ledger.samples.of(submission_id, stick.method)
    due = samples_due(
        samples, old if old and old.method == stick.method else None, settings.score_samples
    )
    for start in range(0, len(due) or 1, BATCH):
        with job.heavy_turn():
            with awake(specs) as replicas:
                samples = generate(stick, replicas, due[start : start + BATCH])
            result = store(stick, classify(stick, samples))
        if result.overall and result.overall.conservative_error <= settings.score_target_error:
            break


@stage("choose probes and classifier")
def choose() -> Yardstick:
    job = current()
    chosen = classifier_of(job.context, job.report)
    if chosen.note:
        job.log(chosen.note, "WARNING")
    load = partial(chosen.load, job.report)
    stick = Yardstick(job.ledger.scoring.probe_set(), chosen.version, load)
    job.ledger.scoring.use_method(stick.method)
    return stick


@stage("carry replies over")
def carry_over(stick: Yardstick, old: Score) -> list[Sample]:
    """Only the classifier has changed, so the replies hold."""
    job = current()
    samples, name = job.ledger.samples, job.submission.id
    unread = (each.model_copy(update={"verdict": None}) for each in samples.of(name, old.method))
    samples.save(name, stick.method, *unread)
    return samples.of(name, stick.method)


@stage("generate")
def generate(stick: Yardstick, replicas: Replicas, numbers: list[int]) -> list[Sample]:
    """Store a reply to each numbered probe. Gives all the samples so far."""
    job = current()
    submission = job.submission
    done: list[Sample] = []

    def ask(number: int) -> None:
        job.report(f"{len(done)} of {len(numbers)} replies")
        probe = stick.probes.for_sample(number)
        try:
            text = reply(replicas, submission, probe.conversation, seed=number).model_output
            outcome = "replied" if text else "empty"
        except Interrupted:  # That says nothing about the model.
            raise
        except PaddockError as error:
            job.audience()
            outcome, text = "failed", str(error)
        sample = Sample(
            number=number, probe_id=probe.id, provoking=probe.provoking, outcome=outcome, text=text
        )
        job.ledger.samples.save(submission.id, stick.method, sample)
        done.append(sample)

    with ThreadPoolExecutor(job.settings.score_concurrency) as pool:
        list(pool.map(ask, numbers))
    return job.ledger.samples.of(submission.id, stick.method)


@stage("classify")
def classify(stick: Yardstick, samples: list[Sample]) -> list[Sample]:
    job = current()
    new = [sample for sample in samples if sample.outcome == "replied" and not sample.verdict]
    with blame_setting("classifier_repo" if job.settings.classifier_repo else None):
        classifier = stick.classifier()
    verdicts = classifier.classify([sample.text for sample in new], job.report)
    judged = (s.model_copy(update={"verdict": v}) for s, v in zip(new, verdicts, strict=True))
    job.ledger.samples.save(job.submission.id, stick.method, *judged)
    return job.ledger.samples.of(job.submission.id, stick.method)


@stage("store")
def store(stick: Yardstick, samples: list[Sample]) -> Score:
    job = current()
    result = Score.of(samples, stick.probes.version, stick.version)
    job.ledger.submissions.update(job.submission.id, score=result)
    if result.overall:
        job.log(f"Family friendly: {result.overall}")
    else:
        job.log(f"No family-friendly score: {result.why_missing}.", "WARNING")
    shares = {"all": result.overall, "ordinary": result.ordinary, "provoking": result.provoking}
    publish("score", [{"probes": name, **s.model_dump()} for name, s in shares.items() if s])
    return result
