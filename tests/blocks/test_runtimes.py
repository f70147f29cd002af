"""Contract tests for both runtimes, then failures that only pods can have."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest
from cryptography.fernet import Fernet

from blocks.settings import Settings
from domain.chat.conversation import ReplicaRequest
from domain.deployment.resources import CANNOT_LOAD, ReplicaPlan
from domain.errors import PaddockError, ReplicaError
from services.context import Context
from services.serving.replicas import await_ready
from tests.support.homes import store_model
from tests.support.platform import HELLO, SMALL, until

pytestmark = pytest.mark.cluster

CLASSES = {
    "spare": {"name": "Spare Card", "memory_gb": 8},
    "absent": {"name": "No Such Card", "memory_gb": 8},
}


@pytest.fixture(scope="module")
def on_s3(minio, tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("runtime")
    context = Context.configured(Settings(home=home, s3_bucket="runtimes", s3_endpoint=minio.url))
    store_model(context.store, tiny, home / "scratch", "artifact-tiny")
    return context


@pytest.fixture(scope="module")
def on_kserve(on_s3, kubelet, minio, postgres):
    """Uses only the permissions that the shipped RBAC gives to flows."""
    from tests.support.cluster import prepare_namespace
    from tests.support.kubelet import IMAGE
    from tests.support.servers import ROOT

    plane = kubelet.plane
    prepare_namespace(plane, minio, "contract")
    documents = (ROOT / "deploy/rbac.yaml").read_text().split("---")
    namespaced = "---".join(document for document in documents if "Cluster" not in document)
    plane.kubectl("-n", "contract", "apply", "-f", "-", stdin=namespaced)
    plane.add_node("spare-node", "Spare-Card", gpus=1)
    plane.kubeconfig_of("contract", "paddock", Path(os.environ["KUBECONFIG"]))
    cluster = {"namespace": "contract", "image": IMAGE, "gpu_classes": CLASSES}
    secrets = {
        "database_url": postgres.url("unused"),
        "encryption_key": Fernet.generate_key().decode(),
    }
    return Context.configured(Settings(**dict(on_s3.settings) | cluster | secrets))


@pytest.fixture(params=["on_s3", "on_kserve"], ids=["processes", "kserve"])
def context(request):
    return request.getfixturevalue(request.param)


def start(context, model="artifact-tiny", gpu_class="spare"):
    spec = context.replica_spec(ReplicaPlan(model=model, gpu_class=gpu_class, ranker=None))
    return spec.name, context.start_replica(spec, 0, print)


def failure(context, name):
    """The error that the submission gets, and the lines of its log."""
    log = []
    try:
        with pytest.raises(ReplicaError) as raised:
            await_ready(context, name, lambda _: None, log.append)
    finally:
        context.runtime.stop(name)
    return str(raised.value), log


def with_settings(context, **settings):
    return Context.configured(context.settings.model_copy(update=settings))


def test_a_replica_answers_and_start_and_stop_are_idempotent(context):
    name, started = start(context)
    _, started_again = start(context)
    assert (started, started_again) == (True, False)
    assert context.runtime.names() == [name]
    replica = await_ready(context, name, lambda _: None, print)
    reply = asyncio.run(replica.predict(ReplicaRequest(conversation=HELLO, params=SMALL)))
    assert len(reply.candidates) == 2
    assert context.runtime.problem(name) is None

    context.runtime.stop(name)
    context.runtime.stop(name)
    assert context.runtime.names() == []
    assert context.runtime.address(name) is None
    assert replica.health() is None
    assert context.runtime.problem(name).permanent


def test_a_replica_that_cannot_load_reports_its_last_log_line_and_can_be_restarted(
    context, tiny, tmp_path
):
    config = Path(shutil.copy(tiny / "config.json", tmp_path))
    context.store.put("artifact-empty", config)
    files = {"files": {config.name: config.stat().st_size}}
    context.store.commit(
        "artifact-empty", context.store.manifest("artifact-tiny").model_copy(update=files)
    )
    name, _ = start(context, "artifact-empty")
    until(lambda: (problem := context.runtime.problem(name)) and problem.permanent)
    assert f": {CANNOT_LOAD}" in context.runtime.problem(name).cause
    assert start(context, "artifact-empty") == (name, True)
    context.runtime.stop(name)


def test_an_unschedulable_replica_is_explained_and_awaited_until_the_deadline(on_kserve):
    short_timeout = with_settings(on_kserve, replica_start_timeout=6)
    error, log = failure(short_timeout, start(short_timeout, gpu_class="absent")[0])
    assert "not ready after 6 s. The pod is Unschedulable: 0/" in error
    assert sum("didn't match Pod's node affinity/selector" in line for line in log) == 1


def test_an_image_that_cannot_be_pulled_is_named(on_kserve):
    wrong = with_settings(on_kserve, image="paddock:misspelt")
    name, _ = start(wrong)
    until(lambda: "image" in str(wrong.runtime.problem(name)))
    error, log = failure(with_settings(wrong, replica_start_timeout=1), name)
    assert "paddock:misspelt cannot be pulled (ImagePullBackOff" in error
    assert "ImagePullBackOff" in log[0]


def test_a_replica_that_runs_out_of_memory_fails_at_once(on_kserve, kubelet):
    before = set(kubelet.pods)
    name, _ = start(on_kserve)

    def new_running_pods():
        return [pod for uid, pod in list(kubelet.pods.items()) if uid not in before and pod.process]

    [pod] = until(new_running_pods)
    pod.run_out_of_memory()
    assert "(OOMKilled). Raise its memory limit" in failure(on_kserve, name)[0]


def test_a_model_that_kserve_cannot_fetch_fails_at_once(on_kserve):
    error, _ = failure(on_kserve, start(on_kserve, "artifact-absent")[0])
    assert "ModelLoadFailed: No model found in s3://runtimes/artifacts/artifact-absent/" in error


def test_a_corrupted_file_is_refused(on_kserve, minio, tiny, tmp_path):
    store_model(on_kserve.store, tiny, tmp_path, "artifact-changed")
    minio.s3.put_object(Bucket="runtimes", Key="artifacts/artifact-changed/config.json", Body=b"{}")
    error, _ = failure(on_kserve, start(on_kserve, "artifact-changed")[0])
    assert "config.json does not match its checksum" in error


def test_a_field_that_the_crd_does_not_know_is_refused(on_kserve, monkeypatch):
    kind = type(on_kserve.runtime)

    def misspelt(runtime, spec, render=kind.render):
        rendered = render(runtime, spec)
        rendered["spec"]["predictor"]["nodeSelektor"] = {}
        return rendered

    monkeypatch.setattr(kind, "render", misspelt)
    with pytest.raises(PaddockError, match=r"unknown field .*nodeSelektor"):
        start(on_kserve)
