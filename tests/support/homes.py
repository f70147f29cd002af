"""A one-machine home with a deployed submission, made without starting a platform."""

from blocks.settings import Settings
from domain.formatter import Formatter
from domain.lifecycle import Status
from domain.plan import Part, Plan
from domain.resources import LOCAL_GPU_CLASS
from domain.submission import Developer, Outcome
from flows.world import World
from tests.support.artifacts import inspect, quantize
from tests.support.ledger import move, submit
from tests.support.platform import SMALL


def store_model(store, model, scratch, key=None):
    source, facts = inspect(model)
    part = Part(source=source, facts=facts, profile="s0")
    key = key or part.artifact
    store.commit(key, quantize(model, scratch, upload=lambda file: store.put(key, file)))
    return part


def home_with_a_submission(home, model):
    home.mkdir(exist_ok=True)
    world = World.configured(Settings(home=home))
    ledger = world.ledger
    ledger.migrate()
    part = store_model(world.store, model, home / "scratch")
    formats = {"formatter": Formatter(), "reward_formatter": Formatter()}
    plan = Plan(model=part, ranker=None, gpu_class=LOCAL_GPU_CLASS, **formats)
    spec = {"model_repo": "old/model", "generation_params": SMALL}
    submission = submit(ledger, Developer(uid="ada"), **spec)
    ledger.submissions.note(submission.id, plan=plan)
    for key in (part.artifact, plan.serving.key):
        ledger.claims.claim(submission, key)
        ledger.claims.mark_ready(key)
    move(ledger, submission, Status.DEPLOYED)
    for _, run in ledger.journal.open_runs():
        ledger.journal.begin_run(submission.id, run.flow, run.flow)
        ledger.journal.end_run(run.flow, Outcome.COMPLETED, None)
    return world, ledger.submissions.get(submission.id)
