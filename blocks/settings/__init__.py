"""Settings, from `PADDOCK_*` variables, then `./paddock.toml`, then the home's `paddock.toml`."""

import json
import os
import tomllib
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from pydantic import SecretStr, ValidationError
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsError,
    TomlConfigSettingsSource,
)

from blocks.settings.fields import CPU_POOL, DEFAULT_HOME, SettingsFields
from domain.arena.standing import RetirementRules
from domain.errors import InvalidInput
from domain.formats.text import decode
from domain.submission.record import Thresholds
from domain.values import invalid, suggest

__all__ = ["CPU_POOL", "DEFAULT_HOME", "FILE_NAME", "Settings"]

FILE_NAME = "paddock.toml"
# Tells a child process to skip the files, so that edits take effect only at the next start.
_RESOLVED = "PADDOCK_SETTINGS_RESOLVED"


class Settings(SettingsFields):
    @classmethod
    def load(cls) -> "Settings":
        local_file = Path(FILE_NAME)
        local_home = _TomlFiles(cls, local_file)().get("home")
        home = os.environ.get("PADDOCK_HOME") or local_home or DEFAULT_HOME
        files = _TomlFiles(cls, [Path(str(home)) / FILE_NAME, local_file])  # The last one wins.
        try:
            return cls(**files())
        except ValidationError as error:
            problems = invalid(error.errors())
            raise InvalidInput(
                f"Bad setting: {problems}", f"Check {FILE_NAME} and the PADDOCK_* variables."
            ) from None
        except SettingsError as error:
            raise InvalidInput(f"Bad setting: {error}.", "Write that variable as JSON.") from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Variables override arguments. Only `load` reads files, and passes them as arguments."""
        return env_settings, init_settings

    @property
    def pools(self) -> list[str]:
        return [CPU_POOL, *self.gpu_classes]

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds.model_validate(self.model_dump(include=set(Thresholds.model_fields)))

    @property
    def retirement(self) -> RetirementRules:
        return RetirementRules(
            **{name: getattr(self, f"retire_{name}") for name in RetirementRules.model_fields}
        )

    @property
    def leaves_out_flagged(self) -> bool:
        return self.namespace is not None if self.screen_voters is None else self.screen_voters

    def kl_limit(self, quantization: str) -> float:
        limits = {"q4": self.kl_limit_q4, "fp8": self.kl_limit_fp8}
        return limits.get(quantization, self.kl_limit_s0)

    def as_environment(self) -> dict[str, str]:
        """The variables that give a child process these same settings."""
        fields = self.model_dump(mode="json", exclude={"url", "key"}, exclude_none=True)
        for name, value in self:
            if name in fields and isinstance(value, SecretStr):
                fields[name] = value.get_secret_value()
        return {_RESOLVED: "1"} | {
            f"PADDOCK_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in fields.items()
        }


class _TomlFiles(TomlConfigSettingsSource):
    """Also reads files with a BOM or in UTF-16, and names the file in errors."""

    def _read_file(self, file_path: Path | Traversable) -> dict[str, Any]:
        if _RESOLVED in os.environ:
            return {}
        try:
            fields = tomllib.loads(decode(file_path.read_bytes(), str(file_path)))
        except tomllib.TOMLDecodeError as error:
            raise InvalidInput(f"{file_path} is not TOML: {error}.") from None
        for name in fields:
            if name not in Settings.model_fields:
                hint = suggest(name, Settings.model_fields)
                raise InvalidInput(f"{file_path}: unknown setting {name!r} ({hint}).")
        return fields
