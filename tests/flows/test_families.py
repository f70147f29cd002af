"""A wrapper and a mixture, from the Hub to a chat."""

from tests.gpu.families.tiny import save_family


def test_a_wrapper_and_a_mixture_deploy_and_chat(in_process, hub_server, tmp_path):
    served = {"mistral3": "MistralForCausalLM", "mixtral": "MixtralForCausalLM"}
    with in_process() as local:
        for family, architecture in served.items():
            hub_server.publish(f"team/{family}", save_family(tmp_path / family, family))
            name = local.submit(f"team/{family}", params={"best_of": 3})
            info = local.decided(name)
            assert info["status"] == "deployed"
            assert architecture in local.log(name)
            assert info["fidelity"]["mean_kl"] > 0
            assert len(local.chat(name).raise_for_status().json()["candidates"]) == 3
            local.tear_down(name)
