"""generate replies to the probe set → classify → store, a batch at a time"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from domain.errors import PaddockError
from domain.friendliness import Sample, Score, method, samples_due
from domain.lifecycle import Status
from domain.probes import PROBE_SET, probe_for
from flows.chat import reply
from flows.job import current
from flows.replicas import awake
from flows.serving import Replicas
from flows.stages import SubmissionId, publish, stage, submission_flow
from gpu.head import Head

if TYPE_CHECKING:
    from gpu.classifier import Classifier

BATCH = 64  # Between batches, the machine is free for a `quantize` that waits.
HEAD = Head.shipped()
METHOD = method(PROBE_SET, HEAD.version)


@submission_flow(acts_on=[Status.DEPLOYED])
def score(submission_id: SubmissionId) -> None:
    """Measure the share of replies that are family friendly. Each run adds samples."""
    job = current()
    settings = job.settings
    specs = [job.world.replica_spec(serving) for serving in job.submission.planned.servings]
    samples = job.ledger.samples.of(submission_id, METHOD)
    due = samples_due(samples, job.submission.score, settings.score_samples)
    for start in range(0, len(due) or 1, BATCH):
        with job.heavy_turn():
            with awake(specs) as replicas:
                samples = generate(replicas, due[start : start + BATCH])
            result = store(classify(samples))
        if result.overall and result.overall.honest_error <= settings.score_target_error:
            break


@stage("generate")
def generate(replicas: Replicas, numbers: list[int]) -> list[Sample]:
    """Store a reply to each numbered probe. Gives all the samples so far."""
    job = current()
    submission = job.submission
    done: list[Sample] = []

    def ask(number: int) -> None:
        job.report(f"{len(done)} of {len(numbers)} replies")
        probe = probe_for(number)
        try:
            text = reply(replicas, submission, probe.conversation, seed=number).model_output
            outcome = "replied" if text else "empty"
        except PaddockError as error:
            job.audience()
            outcome, text = "failed", str(error)
        sample = Sample(
            number=number, probe_id=probe.id, provoking=probe.provoking, outcome=outcome, text=text
        )
        job.ledger.samples.save(submission.id, METHOD, sample)
        done.append(sample)

    with ThreadPoolExecutor(job.settings.score_concurrency) as pool:
        list(pool.map(ask, numbers))
    return job.ledger.samples.of(submission.id, METHOD)


@stage("classify")
def classify(samples: list[Sample]) -> list[Sample]:
    job = current()
    classifier = _classifier(job.world.hub.fetch_shared(HEAD.encoder, HEAD.revision, job.report))
    new = [sample for sample in samples if sample.outcome == "replied" and not sample.verdict]
    verdicts = classifier.classify([sample.text for sample in new], job.report)
    judged = (s.model_copy(update={"verdict": v}) for s, v in zip(new, verdicts, strict=True))
    job.ledger.samples.save(job.submission.id, METHOD, *judged)
    return job.ledger.samples.of(job.submission.id, METHOD)


@stage("store")
def store(samples: list[Sample]) -> Score:
    job = current()
    result = Score.of(samples, PROBE_SET, HEAD.version)
    job.ledger.submissions.note(job.submission.id, score=result)
    if result.overall:
        job.log(f"Family friendly: {result.overall}")
    else:
        job.log(f"No family-friendly score: {result.why_missing}.", "WARNING")
    shares = {"all": result.overall, "ordinary": result.ordinary, "provoking": result.provoking}
    publish("score", [{"probes": name, **s.model_dump()} for name, s in shares.items() if s])
    return result


@cache
def _classifier(encoder: Path) -> "Classifier":
    from gpu.classifier import Classifier

    return Classifier(HEAD, encoder)
