import pytest

from blocks.settings import Settings
from domain.errors import InvalidInput


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The default home, in an empty working directory that is also the user's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("PADDOCK_HOME", raising=False)
    (tmp_path / ".paddock").mkdir()
    return tmp_path / ".paddock"


@pytest.fixture
def nearby(tmp_path):
    return tmp_path / "paddock.toml"


def test_no_configuration_is_needed(home):
    settings = Settings.load()
    assert (settings.home, settings.host, settings.port) == (home, "127.0.0.1", 8400)
    assert {name: gpu.memory_gb for name, gpu in settings.gpu_classes.items()} == {
        "l40s": 48,
        "a6000": 48,
    }
    assert (settings.kl_limit("s0"), settings.kl_limit("q4")) == (0.05, 0.3)


def test_variables_beat_the_nearby_file_which_beats_the_homes(home, nearby, monkeypatch):
    (home / "paddock.toml").write_text("port = 1\nscore_samples = 1\neligible_battles = 1")
    nearby.write_text("port = 2\nscore_samples = 2")
    monkeypatch.setenv("PADDOCK_PORT", "3")
    monkeypatch.setenv("PADDOCK_SCORE_SAMPLES", "")
    settings = Settings.load()
    assert (settings.port, settings.score_samples, settings.thresholds.eligible_battles) == (
        3,
        2,
        1,
    )


def test_the_nearby_file_may_name_the_home(tmp_path, nearby):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "paddock.toml").write_text("port = 1")
    nearby.write_text('home = "state"\r\n', encoding="utf-8-sig")
    assert (Settings.load().home, Settings.load().port) == (tmp_path / "state", 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prot = 1", "did you mean 'port'"),
        ("port = 70000", "Bad setting: port"),
        ("score_samples = true", "Bad setting: score_samples"),
        ("latency_target = nan", "Bad setting: latency_target"),
        ('gpu_classes.h100 = {name = "H100", memory = 80}', "did you mean 'memory_gb'"),
        ('gpu_classes.cpu = {name = "H100", memory_gb = 80}', "'cpu' is taken"),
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
def test_a_bad_setting_is_named(nearby, line, message):
    nearby.write_text(line)
    with pytest.raises(InvalidInput, match=message):
        Settings.load()


@pytest.mark.parametrize(("name", "value"), [("port", "eighty"), ("retry_delays", "1 2")])
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"PADDOCK_{name.upper()}", value)
    with pytest.raises(InvalidInput, match=name):
        Settings.load()


def test_a_child_process_gets_the_same_settings_but_not_the_key(nearby, monkeypatch):
    nearby.write_text('key = "pk"\nretry_delays = []\ngpu_classes.h = {name = "H", memory_gb = 80}')
    parent = Settings.load()
    nearby.unlink()
    for name, value in parent.as_environment().items():
        monkeypatch.setenv(name, value)
    assert Settings.load().model_dump() == parent.model_dump() | {"key": None}
