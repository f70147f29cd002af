"""Contract tests for both runtimes, then failures that only pods can have."""

import asyncio
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
from cryptography.fernet import Fernet

from blocks.settings import Settings
from domain.chat.conversation import ReplicaRequest
from domain.deployment.resources import CANNOT_LOAD, ReplicaPlan
from domain.errors import PaddockError, ReplicaError
from domain.evaluation import default_ranker
from services.context import Context
from services.serving.replicas import await_ready
from services.submissions.build import store_default_ranker
from tests.support.homes import store_model
from tests.support.platform import HELLO, SMALL, until

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]
CLASSES = {
    "spare": {"name": "Spare Card", "memory_gb": 8},
    "absent": {"name": "No Such Card", "memory_gb": 8},
    "nvidia": {"name": "Spare Card", "memory_gb": 8, "runtime_class": "nvidia"},
    "misspelt": {"name": "Spare Card", "memory_gb": 8, "runtime_class": "nvidea"},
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
    downloader = (ROOT / "deploy/downloader.yaml").read_text()
    downloader = downloader.replace("NAMESPACE", "contract").replace("BUCKET", "runtimes")
    plane.kubectl("apply", "-f", "-", stdin=downloader)
    plane.kubectl("-n", "contract", "apply", "-f", ROOT / "deploy/cache.yaml")
    plane.add_node("spare-node", "Spare-Card", gpus=1)
    plane.kubeconfig_of("contract", "paddock", Path(os.environ["KUBECONFIG"]))
    cluster = {"namespace": "contract", "image": IMAGE, "gpu_classes": CLASSES}
    cluster["cache_claim"] = "paddock-cache"  # It stays unbound, until one test binds it.
    secrets = {
        "database_url": postgres.url("unused"),
        "encryption_key": Fernet.generate_key().decode(),
    }
    return Context.configured(Settings(**dict(on_s3.settings) | cluster | secrets))


@pytest.fixture(params=["on_s3", "on_kserve"], ids=["processes", "kserve"])
def context(request):
    return request.getfixturevalue(request.param)


def start(context, model="artifact-tiny", gpu_class="spare", ranker=None, **size):
    spec = context.replica_spec(
        ReplicaPlan(model=model, gpu_class=gpu_class, ranker=ranker, **size)
    )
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


def change_predictor(monkeypatch, context, change):
    kind = type(context.runtime)

    def changed(runtime, spec, render=kind.render):
        rendered = render(runtime, spec)
        change(rendered["spec"]["predictor"])
        return rendered

    monkeypatch.setattr(kind, "render", changed)


def pod_of(kubelet, name):
    pods = list(kubelet.pods.values())
    return [pod for pod in pods if pod.object["metadata"]["name"].startswith(name)][-1]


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


def test_a_replica_is_kept_off_a_node_whose_disk_is_too_small_for_it(on_kserve):
    name, _ = start(on_kserve, weight_bytes=480e9)  # The node has 500 GB.
    until(lambda: "Insufficient ephemeral-storage" in str(on_kserve.runtime.problem(name)), 60)
    on_kserve.runtime.stop(name)


def test_a_replica_that_runs_out_of_memory_fails_at_once(on_kserve, kubelet):
    before = set(kubelet.pods)
    name, _ = start(on_kserve)

    def new_running_pods():
        pods = [pod for uid, pod in list(kubelet.pods.items()) if uid not in before]
        return [pod for pod in pods if pod.process and "gpu.server" in pod.process.args]

    [pod] = until(new_running_pods)
    pod.run_out_of_memory()
    assert "(OOMKilled). Raise its memory limit" in failure(on_kserve, name)[0]


def test_a_model_that_kserve_cannot_fetch_fails_at_once(on_kserve):
    error, _ = failure(on_kserve, start(on_kserve, "artifact-absent")[0])
    assert error.startswith("KServe could not download the model: ")
    assert "No model found in artifacts/artifact-absent/" in error


def test_a_corrupted_file_is_refused(on_kserve, minio, tiny, tmp_path):
    store_model(on_kserve.store, tiny, tmp_path, "artifact-changed")
    minio.s3.put_object(Bucket="runtimes", Key="artifacts/artifact-changed/config.json", Body=b"{}")
    error, _ = failure(on_kserve, start(on_kserve, "artifact-changed")[0])
    assert "config.json does not match its checksum" in error


def test_a_field_that_the_crd_does_not_know_is_refused(on_kserve, monkeypatch):
    change_predictor(monkeypatch, on_kserve, lambda predictor: predictor.update(nodeSelektor={}))
    with pytest.raises(PaddockError, match=r"unknown field .*nodeSelektor"):
        start(on_kserve)


def test_a_predictor_without_a_cpu_limit_fails_with_kserves_message(on_kserve, monkeypatch):
    """KServe fills in a limit of 1, which is below the request."""

    def drop_limit(predictor):
        del predictor["containers"][0]["resources"]["limits"]["cpu"]

    change_predictor(monkeypatch, on_kserve, drop_limit)
    error, _ = failure(on_kserve, start(on_kserve)[0])
    assert "(ReconcileFailed): fails to reconcile predictor: Deployment.apps" in error
    assert '"4": must be less than or equal to cpu limit of 1' in error


def test_kserves_stock_downloader_violates_the_restricted_standard(on_kserve, monkeypatch):
    change_predictor(monkeypatch, on_kserve, lambda each: each.pop("storageContainerName"))
    error, _ = failure(on_kserve, start(on_kserve)[0])
    assert 'pod: violates PodSecurity "restricted:latest"' in error
    assert "deploy/downloader.yaml" in error


@pytest.mark.parametrize(
    ("rule", "gpu_class", "cause", "remedy"),
    [
        (None, "misspelt", 'RuntimeClass "nvidea" not found', "Correct runtime_class"),
        (
            ("ResourceQuota", {"hard": {"limits.memory": "16Gi"}}),
            "spare",
            "exceeded quota: rule, requested: limits.memory=32G",
            "Raise the namespace's ResourceQuota",
        ),
        (
            ("ResourceQuota", {"hard": {"services": "0"}}),
            "spare",
            "is forbidden: exceeded quota: rule, requested: services=1",
            "Raise the namespace's ResourceQuota",
        ),
        (
            ("LimitRange", {"limits": [{"type": "Container", "max": {"cpu": "2"}}]}),
            "spare",
            "maximum cpu usage per Container is 2, but limit is 4",
            "Change the namespace's LimitRange",
        ),
    ],
    ids=["runtime class", "quota", "quota of services", "limit range"],
)
def test_a_refused_replica_fails_with_the_clusters_message(
    on_kserve, kubelet, rule, gpu_class, cause, remedy
):
    with kubelet.plane.rule("contract", *rule) if rule else nullcontext():
        error, _ = failure(on_kserve, start(on_kserve, gpu_class=gpu_class)[0])
    assert cause in error
    assert remedy in error
    assert "not ready after" not in error


def test_a_bucket_that_the_manifests_do_not_name_is_reported(on_kserve):
    other = with_settings(on_kserve, s3_bucket="another")
    error, _ = failure(other, start(other)[0])
    assert 'ClusterStorageContainer "paddock-contract" does not support' in error
    assert "kubectl apply -k deploy" in error


def test_a_replica_waits_for_quota_that_another_one_uses(on_kserve, kubelet):
    runtime = on_kserve.runtime
    with kubelet.plane.rule("contract", "ResourceQuota", {"hard": {"limits.cpu": "6"}}):
        first, _ = start(on_kserve, "artifact-first", "absent")
        until(lambda: "Unschedulable" in str(runtime.problem(first)), 60)
        second, _ = start(on_kserve, "artifact-second", "absent")
        until(lambda: "exceeded quota" in str(runtime.problem(second)), 60)
        assert not runtime.problem(second).permanent
        runtime.stop(first)
        until(lambda: "Unschedulable" in str(runtime.problem(second)), 120)
        runtime.stop(second)


def test_a_replica_gets_its_runtime_class_variables_and_cache_and_ranks_without_the_hub(
    on_kserve, kubelet, tmp_path
):
    plane = kubelet.plane
    runtime_class = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    plane.http.post("/apis/node.k8s.io/v1/runtimeclasses", json=runtime_class).raise_for_status()
    plane.add_volume("contract-cache", "ReadWriteMany", "contract", "paddock-cache")
    ranker = default_ranker.as_part()
    store_default_ranker(on_kserve, ranker, lambda _: None)
    variables = {"HF_HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}  # The Hub cache is empty.
    context = with_settings(on_kserve, replica_environment=variables)

    name, _ = start(context, gpu_class="nvidia", ranker=ranker.artifact)
    replica = await_ready(context, name, lambda _: None, print)
    reply = asyncio.run(replica.predict(ReplicaRequest(conversation=HELLO, params=SMALL)))
    pod = pod_of(kubelet, name)
    environment = psutil.Process(pod.process.pid).environ()
    context.runtime.stop(name)

    assert reply.reward_input
    assert pod.spec["runtimeClassName"] == "nvidia"
    assert variables.items() <= environment.items()
    kernels = kubelet.folder / "claims/paddock-cache/kernels/nvidia"
    assert environment["VLLM_CACHE_ROOT"] == str(kernels / "vllm")


def test_a_replica_loads_though_the_downloader_skips_an_empty_file(
    on_kserve, kubelet, tiny, tmp_path
):
    store = on_kserve.store
    store_model(store, tiny, tmp_path, "artifact-sparse")
    (empty := tmp_path / "merges.txt").touch()
    store.put("artifact-sparse", empty)
    manifest = store.manifest("artifact-sparse")
    files = manifest.files | {empty.name: 0}
    store.commit("artifact-sparse", manifest.model_copy(update={"files": files}))

    name, _ = start(on_kserve, "artifact-sparse")
    await_ready(on_kserve, name, lambda _: None, print)
    on_kserve.runtime.stop(name)
    pod = pod_of(kubelet, name)
    mount = pod.spec["containers"][0]["volumeMounts"][-1]
    downloaded = {file.name for file in pod.mounted(mount).iterdir()}
    assert files.keys() - downloaded == {empty.name}
