"""Reads a model's config.json and its other JSON files. It does not import torch."""

import json
from pathlib import Path
from typing import Any

from domain.deployment.source import CONFIG
from domain.errors import UnusableModel

_REMEDY = "Save the model again with save_pretrained()."


def read_config(folder: Path) -> dict[str, Any]:
    """The model's config.json, exactly as written."""
    return read_json(folder / CONFIG)


def read_json(file: Path, missing_ok: bool = False) -> dict[str, Any]:
    """The JSON object in one of a model's files, or {} if it is absent and `missing_ok`."""
    if missing_ok and not file.exists():
        return {}
    try:
        content = json.loads(file.read_bytes())  # Given bytes, json accepts a BOM.
    except OSError as error:
        raise UnusableModel(
            f"Cannot read {file}: {error.strerror}.", "Check that the model's folder is complete."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UnusableModel(f"{file.name} is not JSON: {error}.", _REMEDY) from None
    if not isinstance(content, dict):
        raise UnusableModel(f"{file.name} is not a JSON object.", _REMEDY)
    return content
