import json

from tests.support.platform import paddock
from tests.support.servers import free_port


def test_the_doctor_names_what_is_wrong_and_goes_on_to_the_rest(tmp_path):
    nobody = f"127.0.0.1:{free_port()}"
    broken = {
        "PADDOCK_HUB_ENDPOINT": f"http://{nobody}",
        "PADDOCK_DATABASE_URL": f"postgresql://ann:hunter2@{nobody}/paddock",
        "PADDOCK_ENGINE": "vllm",
        "HF_HUB_CACHE": str(tmp_path / "empty"),
    }
    done = paddock("doctor", "--json", home=tmp_path, PATH=str(tmp_path), **broken)
    findings = {each["check"]: each for each in json.loads(done.stdout)}
    assert (done.returncode, done.stderr) == (
        1,
        "Error: These need mending: hub, models, ledger, engine.\n",
    )
    assert "database_url" in findings["ledger"]["remedy"]
    assert "hunter2" not in done.stdout
    assert (findings["store"]["ok"], list(tmp_path.glob("artifacts/*"))) == (True, [])
