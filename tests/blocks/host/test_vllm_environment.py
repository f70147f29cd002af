import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from blocks.host import vllm_environment as vllm
from blocks.host.pip import redact
from domain.deployment.engines import VLLM_VERSION
from domain.errors import StorageError, Unavailable
from tests.support.servers import free_port
from tests.support.wheels import offer_vllm


@pytest.fixture
def home(tmp_path, monkeypatch):
    offer_vllm(monkeypatch, tmp_path / "wheels", VLLM_VERSION)
    (tmp_path / "my home").mkdir()
    return tmp_path / "my home"


def environments(home):
    return [path.name for path in (home / vllm.FOLDER).iterdir() if path.is_dir()]


def test_one_of_two_installations_replaces_an_old_version_and_a_partial_one(home):
    (home / vllm.FOLDER / "0.1.0" / "bin").mkdir(parents=True)
    vllm.bin_folder(home).mkdir(parents=True)
    (vllm.bin_folder(home) / "vllm").touch()  # as a killed installation leaves it
    assert not vllm.is_installed(home)

    reports = ([], [])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda seen: vllm.install(home, seen.append), reports))
    waited, installed = sorted(reports, reverse=True)
    assert set(waited) == {"waiting for another installation to end"}
    assert installed[0] == "finding the packages"
    program = vllm.bin_folder(home) / "vllm"
    assert subprocess.check_output([program], text=True) == f"{VLLM_VERSION}\n"
    assert environments(home) == [VLLM_VERSION]
    assert vllm.is_installed(home)
    # Its programs name the old path.
    assert not vllm.is_installed(home.rename(home.with_name("moved")))


def test_an_interrupt_leaves_no_process_and_no_files(home):
    started = []

    def interrupt(_):
        assert vllm.is_being_installed(home)
        started.extend(each for each in psutil.Process().children() if "venv" in each.cmdline())
        if started:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        vllm.install(home, interrupt)
    assert not any(each.is_running() for each in started)
    assert environments(home) == []


def test_an_index_that_is_down_is_named_without_its_credentials(home, monkeypatch):
    index = f"127.0.0.1:{free_port()}"
    for name in ("PIP_NO_INDEX", "PIP_FIND_LINKS"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://secret1:secret2@{index}/secret3/simple")
    monkeypatch.setenv("PIP_RETRIES", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (home / vllm.FOLDER / "0.1.0").mkdir(parents=True)
    reports = []
    with pytest.raises(Unavailable, match="could not reach its package index") as raised:
        vllm.install(home, reports.append)
    log = (home / vllm.FOLDER / "install.log").read_text()
    assert index in log
    assert "secret" not in f"{log} {reports} {raised.value.cause}"
    assert environments(home) == ["0.1.0"]


def test_a_full_disk_is_found_before_the_download(home, monkeypatch):
    monkeypatch.setattr(vllm, "INSTALL_BYTES", 1e18)
    with pytest.raises(StorageError, match=r"needs .* GB of disk"):
        vllm.install(home, pytest.fail)


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("in https://a:p@s'/s@x.test/t/simple", "in https://x.test/.../"),
        ("in https://a:b@x.test, https://c:d@y.test", "in https://x.test, https://y.test"),
        ("proxy ann:p/w@x.test:3128", "proxy x.test:3128"),
        ("403 for https://x.test?token=t", "403 for https://x.test"),
        ("https://x.test/t/a-1.whl?token=t (2 MB)", "https://x.test/.../a-1.whl (2 MB)"),
        ("exceeded with url: /t/simple/ (Caused by", "exceeded with url: /... (Caused by"),
    ],
)
def test_only_the_host_of_a_url_is_shown(line, shown):
    assert redact(line) == shown
