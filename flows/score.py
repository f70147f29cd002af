"""Measures the share of a submission's replies that are family friendly, and their defects."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

from blocks.hub_errors import blame_setting
from domain.chat.truncation import Truncation, warning_for_many
from domain.errors import Cancelled, EndpointDown, Interrupted, PaddockError
from domain.evaluation.probes import ProbeSet
from domain.submission.defect_rates import DefectRates, Diagnosis
from domain.submission.friendliness import Findings, Sample, Score, method, samples_due
from domain.submission.lifecycle import Status
from domain.submission.submission import Submission
from flows.support.decorators import SubmissionId, submission_flow
from flows.support.replica_tasks import running_replicas
from flows.support.stages import publish, stage
from services.evaluation.classifier_choice import ChosenClassifier, choose_classifier
from services.evaluation.diagnosis import Diagnoser
from services.runs.precedence import gives_way
from services.runs.run import current
from services.serving.chat import reply
from services.serving.replicas import Replicas

BATCH = 64  # The machine lock is released between batches, so that `quantize` can run.


class ScoringMethod:
    """The probes and the models. Not a dataclass, which Prefect would scan at each stage."""

    def __init__(
        self, probes: ProbeSet, classifier: ChosenClassifier, diagnoser: Diagnoser
    ) -> None:
        self.probes = probes
        self.diagnoser = diagnoser
        self.classifier = classifier.version
        # This flow holds no slot, so it leaves the GPU's memory to the replicas.
        self.load_classifier = cache(lambda: classifier.load(current().report, on_cpu=True))
        self.name = method(probes.version, classifier.version)


@submission_flow(acts_on=set(Status) - {Status.PENDING})
@gives_way
def score(submission_id: SubmissionId) -> None:
    """Measure how many replies are family friendly, and how many defective. Each run adds some."""
    run = current()
    submission = run.submission
    scoring = choose_method()
    old = submission.score
    if old and old.method != scoring.name and old.probe_set == scoring.probes.version:
        with run.machine_lock():
            samples = carry_over(submission, scoring, old)
            classified = classify(submission, scoring, samples)
            store(submission, scoring, diagnose(submission, scoring, classified))
        return
    if submission.status is not Status.DEPLOYED:
        raise Cancelled(f"{submission_id} is {submission.status}, and cannot give new replies.")

    specs = run.context.replica_specs(submission)
    last_step: object = scoring
    for numbers in _batches(submission, scoring):
        with ExitStack() as machine:
            if not submission.is_endpoint:
                machine.enter_context(run.machine_lock())
            with running_replicas(specs, wait_for=[last_step]) as replicas:
                samples = generate(submission, scoring, replicas, numbers)
            if submission.is_endpoint:  # Its rate limits must not hold up the machine.
                machine.enter_context(run.machine_lock())
            classified = classify(submission, scoring, samples)
            result = store(submission, scoring, diagnose(submission, scoring, classified))
        last_step = result
        if result.overall and result.overall.conservative_error <= run.settings.score_target_error:
            break


@stage("choose probes and classifier")
def choose_method() -> ScoringMethod:
    run = current()
    classifier = choose_classifier(run.context, run.report)
    if classifier.note:
        run.log(classifier.note, "WARNING")
    diagnoser = Diagnoser.best_available(run.settings, run.report)
    for defect, reason in diagnoser.unchecked.items():
        run.log(f"Not checking for {defect} replies: {reason}", "WARNING")
    scoring = ScoringMethod(run.ledger.scoring.probe_set(), classifier, diagnoser)
    run.ledger.scoring.use_method(scoring.name)
    return scoring


@stage("carry replies over")
def carry_over(submission: Submission, scoring: ScoringMethod, old: Score) -> list[Sample]:
    """Only the classifier has changed, so the stored replies can be classified again."""
    samples = current().ledger.samples
    replies = samples.of(submission.id, old.method)
    unclassified = [sample.model_copy(update={"verdict": None}) for sample in replies]
    samples.save(submission.id, scoring.name, *unclassified)
    return samples.of(submission.id, scoring.name)


@stage("generate")
def generate(
    submission: Submission, scoring: ScoringMethod, replicas: Replicas, numbers: list[int]
) -> list[Sample]:
    """Store a reply for each sample number, and return all the samples so far."""
    run = current()
    done: list[Sample] = []
    prompts: list[Truncation] = []

    def ask(number: int) -> None:
        run.report(f"{len(done)} of {len(numbers)} replies")
        probe = scoring.probes.for_sample(number)
        finish = None
        try:
            answer = reply(replicas, submission, probe.conversation, seed=number)
            prompts.append(answer.truncated)
            text = answer.model_output
            finish = answer.chosen.finish
            outcome = "replied" if text else "empty"
        except (Interrupted, EndpointDown):  # An outage must not count against the model.
            raise
        except PaddockError as error:
            run.check_cancelled()
            text = str(error)
            outcome = "failed"
        sample = Sample(
            number=number,
            probe_id=probe.id,
            provoking=probe.provoking,
            outcome=outcome,
            text=text,
            finish=finish,
        )
        run.ledger.samples.save(submission.id, scoring.name, sample)
        done.append(sample)

    with ThreadPoolExecutor(run.settings.score_concurrency) as pool:
        list(pool.map(ask, numbers))
    if failed := [sample.text for sample in done if sample.outcome == "failed"]:
        run.log(f"{len(failed)} of {len(done)} requests failed. The first: {failed[0]}", "WARNING")
    if warning := warning_for_many(prompts):
        run.log(warning, "WARNING")
    return run.ledger.samples.of(submission.id, scoring.name)


@stage("classify")
def classify(submission: Submission, scoring: ScoringMethod, samples: list[Sample]) -> list[Sample]:
    run = current()
    new = [sample for sample in samples if sample.outcome == "replied" and not sample.verdict]
    with blame_setting("classifier_repo" if run.settings.classifier_repo else None):
        classifier = scoring.load_classifier()
    verdicts = classifier.classify([sample.text for sample in new], run.report)
    classified = [
        sample.model_copy(update={"verdict": verdict})
        for sample, verdict in zip(new, verdicts, strict=True)
    ]
    run.ledger.samples.save(submission.id, scoring.name, *classified)
    return run.ledger.samples.of(submission.id, scoring.name)


@stage("diagnose")
def diagnose(submission: Submission, scoring: ScoringMethod, samples: list[Sample]) -> list[Sample]:
    """Find the defects of the replies that these detectors have not yet seen."""
    run = current()
    version = scoring.diagnoser.version
    answered = [sample for sample in samples if sample.outcome != "failed"]
    new = [each for each in answered if not each.findings or each.findings.version != version]
    replies = [
        (scoring.probes.for_sample(each.number).conversation, each.text, each.finish)
        for each in new
    ]
    diagnosed = [
        sample.model_copy(update={"findings": Findings(defects=defects, version=version)})
        for sample, defects in zip(new, scoring.diagnoser.defects(replies, run.report), strict=True)
    ]
    run.ledger.samples.save(submission.id, scoring.name, *diagnosed)
    return run.ledger.samples.of(submission.id, scoring.name)


@stage("store")
def store(submission: Submission, scoring: ScoringMethod, samples: list[Sample]) -> Score:
    run = current()
    result = Score.of(samples, scoring.probes.version, scoring.classifier)
    defects = _defect_rates(scoring, samples)
    run.ledger.submissions.update(submission.id, score=result, defects=defects)
    if result.overall:
        run.log(f"Family friendly: {result.overall}")
    else:
        run.log(f"No family-friendly score: {result.why_missing}.", "WARNING")
    if defects:
        run.log(f"Defective replies: {defects.any}")
    if defects and defects.score_warning:
        run.log(defects.score_warning, "WARNING")
    shares = {"all": result.overall, "ordinary": result.ordinary, "provoking": result.provoking}
    publish("score", [{"probes": name, **s.model_dump()} for name, s in shares.items() if s])
    return result


def _defect_rates(scoring: ScoringMethod, samples: list[Sample]) -> DefectRates | None:
    diagnoses = [
        Diagnosis(
            sample.probe_id,
            scoring.probes.shown_to_submitters(sample.number),
            sample.text,
            sample.findings.defects,
        )
        for sample in sorted(samples, key=lambda each: each.provoking)  # for inoffensive examples
        if sample.findings
    ]
    if not diagnoses:
        return None
    return DefectRates.of(diagnoses, scoring.diagnoser.version, scoring.diagnoser.unchecked)


def _batches(submission: Submission, scoring: ScoringMethod) -> list[list[int]]:
    """The sample numbers to generate, in batches. An empty batch only classifies stored replies."""
    run = current()
    stored = run.ledger.samples.of(submission.id, scoring.name)
    old = submission.score
    comparable = old if old and old.method == scoring.name else None
    due = samples_due(stored, comparable, run.settings.score_samples)
    return [due[start : start + BATCH] for start in range(0, len(due), BATCH)] or [[]]
