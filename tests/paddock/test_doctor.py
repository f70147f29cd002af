import json

from tests.support.platform import paddock
from tests.support.servers import free_port


def test_doctor_reports_failed_checks_and_still_runs_the_others(tmp_path):
    unreachable = f"127.0.0.1:{free_port()}"
    broken = {
        "PADDOCK_HUB_ENDPOINT": f"http://{unreachable}",
        "PADDOCK_DATABASE_URL": f"postgresql://ann:hunter2@{unreachable}/paddock",
        "PADDOCK_ENGINE": "vllm",
        "HF_HUB_CACHE": str(tmp_path / "empty"),
    }
    done = paddock("doctor", "--json", home=tmp_path, PATH=str(tmp_path), **broken)
    findings = {each["check"]: each for each in json.loads(done.stdout)}
    assert done.returncode == 1
    assert done.stderr == "Error: Failed checks: hub, models, ledger, engine.\n"
    assert "database_url" in findings["ledger"]["remedy"]
    assert "hunter2" not in done.stdout
    assert findings["store"]["ok"]
    assert list(tmp_path.glob("artifacts/*")) == []
