import subprocess
import sys

import pytest

from domain.errors import UnusableModel
from gpu.model.config import read_config, read_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_config_is_read_with_or_without_a_bom(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{"name": "Zoë"}', encoding=encoding)
    assert read_config(tmp_path) == {"name": "Zoë"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not JSON"),
        (b'{"name": "\xff"}', "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b"[]", "is not a JSON object"),
    ],
    ids=["empty", "not utf-8", "too deep", "a list"],
)
def test_a_malformed_config_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(UnusableModel, match=f"config.json {message}"):
        read_config(tmp_path)


def test_a_missing_file_is_an_error_unless_it_is_optional(tmp_path):
    with pytest.raises(UnusableModel, match=r"config\.json: No such file"):
        read_config(tmp_path)
    assert read_json(tmp_path / "tokenizer_config.json", missing_ok=True) == {}


def test_reading_a_config_does_not_import_torch_or_transformers():
    code = "import sys, gpu.model.config; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
