"""A one-machine home with a deployed submission, made without starting a platform."""

from blocks.settings import Settings
from domain.chat.formatter import Formatter
from domain.deployment.resources import LOCAL_GPU_CLASS
from domain.submission.lifecycle import Status
from domain.submission.plan import Part, Plan
from domain.submission.submission import Developer
from services.context import Context
from tests.support.artifacts import inspect, quantize
from tests.support.ledger import complete_run, move, submit
from tests.support.platform import SMALL


def store_model(store, model, scratch, key=None):
    source, facts = inspect(model)
    part = Part(source=source, facts=facts, quantization="s0")
    key = key or part.artifact
    store.commit(key, quantize(model, scratch, upload=lambda file: store.put(key, file)))
    return part


def home_with_a_submission(home, model):
    home.mkdir(exist_ok=True)
    context = Context.configured(Settings(home=home))
    ledger = context.ledger
    ledger.migrate()
    part = store_model(context.store, model, home / "scratch")
    formats = {"formatter": Formatter(), "reward_formatter": Formatter()}
    plan = Plan(model=part, ranker=None, gpu_class=LOCAL_GPU_CLASS, **formats)
    spec = {"model_repo": "old/model", "generation_params": SMALL}
    submission = submit(ledger, Developer(uid="ada"), **spec)
    ledger.submissions.update(submission.id, plan=plan)
    for key in (part.artifact, plan.replica.key):
        ledger.claims.claim(submission, key)
        ledger.claims.mark_ready(key)
    move(ledger, submission, Status.DEPLOYED)
    for _, run in ledger.runs.open_runs():
        complete_run(ledger, submission.id, run.flow)
    return context, ledger.submissions.get(submission.id)
