import pytest

from blocks.settings import Settings
from domain.errors import InvalidInput


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The default home, inside an empty folder that is both the working directory and $HOME."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("PADDOCK_HOME", raising=False)
    (tmp_path / ".paddock").mkdir()
    return tmp_path / ".paddock"


@pytest.fixture
def local_file(tmp_path):
    return tmp_path / "paddock.toml"


def test_no_configuration_is_needed(home):
    settings = Settings.load()
    assert (settings.home, settings.host, settings.port) == (home, "127.0.0.1", 8400)
    assert {name: gpu.memory_gb for name, gpu in settings.gpu_classes.items()} == {
        "l40s": 48,
        "a6000": 48,
    }
    assert (settings.kl_limit("s0"), settings.kl_limit("q4")) == (0.05, 0.3)


def test_variables_override_the_local_file_which_overrides_the_home_file(
    home, local_file, monkeypatch
):
    (home / "paddock.toml").write_text("port = 1\nscore_samples = 1\neligible_battles = 1")
    local_file.write_text("port = 2\nscore_samples = 2")
    monkeypatch.setenv("PADDOCK_PORT", "3")
    monkeypatch.setenv("PADDOCK_SCORE_SAMPLES", "")
    settings = Settings.load()
    assert settings.port == 3
    assert settings.score_samples == 2
    assert settings.thresholds.eligible_battles == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(local_file, encoding):
    local_file.write_text('port = 1\r\nanchor = "Zoë"\r\n', encoding=encoding)
    settings = Settings.load()
    assert (settings.port, settings.anchor) == (1, "Zoë")


def test_the_local_file_can_set_the_home(tmp_path, local_file):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "paddock.toml").write_text("port = 1")
    local_file.write_text('home = "state"\r\n', encoding="utf-8-sig")
    assert (Settings.load().home, Settings.load().port) == (tmp_path / "state", 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prot = 1", "did you mean 'port'"),
        ("port = 70000", "Bad setting: port"),
        ("score_samples = true", "Bad setting: score_samples"),
        ("latency_target = nan", "Bad setting: latency_target"),
        ('gpu_classes.h100 = {name = "H100", memory = 80}', "did you mean 'memory_gb'"),
        ('gpu_classes.cpu = {name = "H100", memory_gb = 80}', "'cpu' is reserved"),
        ('gpu_classes.H_1 = {name = "H100", memory_gb = 80}', "gpu_classes.H_1"),
        ('namespace = "paddock"', "set image and database_url and"),
        ('namespace = "far-too-long-for-kserve"', "at most 20"),
        ('database_url = "postgresql://a:p@ss@h/d"', "written as %40"),
        ('database_url = "mysql://h/d"', "should be postgresql://"),
        ('encryption_key = "short"', "openssl rand"),
        ('s3_prefix = "../"', "s3_prefix"),
        ("\nport: 1", "not TOML.*line 2"),
    ],
)
def test_a_bad_setting_is_named(local_file, line, message):
    local_file.write_text(line)
    with pytest.raises(InvalidInput, match=message):
        Settings.load()


@pytest.mark.parametrize(("name", "value"), [("port", "eighty"), ("retry_delays", "1 2")])
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"PADDOCK_{name.upper()}", value)
    with pytest.raises(InvalidInput, match=name):
        Settings.load()


def test_a_child_process_gets_the_same_settings_but_not_the_key(local_file, monkeypatch):
    lines = ['key = "pk"', "retry_delays = []", 'gpu_classes.h = {name = "H", memory_gb = 80}']
    local_file.write_text("\n".join(lines))
    parent = Settings.load()
    local_file.write_text('url = "http://edited-since"')
    for name, value in parent.as_environment().items():
        monkeypatch.setenv(name, value)
    assert Settings.load().model_dump() == parent.model_dump() | {"key": None}
