"""The refusals that the test cluster cannot produce. test_runtimes.py has the others."""

import pytest

from blocks.kubernetes.pods import diagnose
from blocks.kubernetes.refusals import refusal

QUOTA = 'pods "a-1" is forbidden: exceeded quota: q, requested: {}, used: {}, limited: {}'


@pytest.mark.parametrize(
    ("message", "permanent"),
    [
        ('Operation cannot be fulfilled on deployments.apps "a": the object was modified', False),
        ('fails to reconcile predictor: deployments.apps "a" already exists', False),
        ('Internal error occurred: failed calling webhook "pod-mutator": EOF', False),
        ('pods "a-1" is forbidden: status unknown for quota: q, resources: pods', False),
        ('admission webhook "policy" denied the request: images must be signed', True),
        (QUOTA.format("memory=32G", "memory=1Gi", "memory=30Gi"), False),
        (QUOTA.format("memory=32G", "memory=0", "memory=29Gi"), True),
        (QUOTA.format("cpu=500m,pods=1", "cpu=4,pods=3", "cpu=4,pods=3"), False),
        (QUOTA.format("cpu=8,pods=1", "cpu=4,pods=3", "cpu=4,pods=3"), True),
    ],
)
def test_a_refusal_is_permanent_unless_waiting_can_help(message, permanent):
    assert refusal("Refused", message).permanent is permanent


def test_each_attempt_at_a_pod_gives_the_same_problem():
    message = 'Error creating: pods "job-{}" is forbidden: pod rejected: RuntimeClass "x" not found'
    first = refusal("Refused", message.format("abcde"))
    assert first == refusal("Refused", "(combined from similar events): " + message.format("fghij"))
    assert first.cause == 'Refused: pod rejected: RuntimeClass "x" not found.'


def test_a_cache_that_the_kubelet_cannot_prepare_fails_at_once():
    message = 'failed to create subPath directory for volumeMount "cache" of container "job"'
    waiting = {"reason": "CreateContainerConfigError", "message": message}
    problem = diagnose({"status": {"containerStatuses": [{"state": {"waiting": waiting}}]}})
    assert problem.permanent
    assert "cache_claim" in problem.remedy
