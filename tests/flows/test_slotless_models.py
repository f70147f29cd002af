"""Flows without a slot must leave the GPU's memory to the replicas."""

import pytest

from gpu import device


@pytest.mark.slow
def test_the_classifier_and_the_language_model_run_on_the_cpu(
    in_process, tiny, smollm, monkeypatch
):
    asked = {}
    for module in ("classifier", "fluency"):

        def choose(on_cpu=False, module=module):
            asked[module] = on_cpu
            return device.device(on_cpu)

        monkeypatch.setattr(f"gpu.scoring.{module}.device", choose)
    with in_process(PADDOCK_CHECK_COHERENCE="true", PADDOCK_HUB_ENDPOINT="") as local:
        local.settled(local.submit(tiny, evaluations=["score"]))
    assert asked == {"classifier": True, "fluency": True}
