"""Settings, from `PADDOCK_*` variables, then `./paddock.toml`, then the home's `paddock.toml`."""

import json
import os
import re
import tomllib
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from cryptography.fernet import Fernet
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
    TomlConfigSettingsSource,
)

from domain.arena.standing import RetirementRules
from domain.deployment.gpus import GpuClass
from domain.deployment.latency import REFERENCE_LATENCY
from domain.deployment.resources import LOCAL_GPU_CLASS, EngineName
from domain.errors import InvalidInput
from domain.evaluation.judging import Rubric
from domain.formats.text import decode
from domain.submission.record import Thresholds
from domain.submission.spec import RankerName, Repo
from domain.values import invalid, suggest

FILE_NAME = "paddock.toml"
DEFAULT_HOME = Path("~/.paddock")
# Tells a child process to skip the files, so that edits take effect only at the next start.
_RESOLVED = "PADDOCK_SETTINGS_RESOLVED"

CPU_POOL = "cpu"
_DNS_LABEL = r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="PADDOCK_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    # Home folder and network
    home: Path = DEFAULT_HOME
    url: str | None = None
    key: SecretStr | None = None
    host: str = "127.0.0.1"
    port: int = Field(default=8400, ge=0, le=65535)
    prefect_port: int | None = Field(default=None, ge=0, le=65535)
    public: bool = True
    cors_origins: list[str] = []
    hub_endpoint: str | None = None

    # Secrets and storage
    admin_key: SecretStr | None = Field(default=None, min_length=32)
    encryption_key: SecretStr | None = None
    database_url: SecretStr | None = None
    s3_bucket: str | None = Field(default=None, pattern=r"^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$")
    s3_prefix: str = Field(default="artifacts/", pattern=r"^(\w[\w.-]*/)+$")
    s3_endpoint: str | None = Field(default=None, pattern=r"^https?://[^\s/@]+/?$")
    s3_region: str = Field(default="us-east-1", pattern=r"^[\w-]+$")
    s3_checksums: Literal["when_supported", "when_required"] = "when_supported"
    model_cache_gb: PositiveFloat = 200

    # Kubernetes. KServe allows 52 characters for the namespace plus a replica's name of 32.
    namespace: str | None = Field(default=None, pattern=_DNS_LABEL, max_length=20)
    image: str | None = None
    cpu_image: str | None = None
    cache_claim: str | None = Field(default=None, pattern=_DNS_LABEL)
    replica_environment: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = {}
    job_ttl: int = Field(default=300, ge=0)
    pod_start_timeout: PositiveFloat = 1200
    gpu_classes: dict[Annotated[str, Field(pattern=_DNS_LABEL, max_length=40)], GpuClass] = {
        "l40s": GpuClass(name="NVIDIA L40S", memory_gb=48),
        "a6000": GpuClass(name="NVIDIA RTX A6000", memory_gb=48),
    }

    # Quantization and serving
    gpu_prices: dict[str, NonNegativeFloat] = {}  # dollars an hour, by GPU class
    engine: EngineName = "builtin"
    slots: PositiveInt | None = None
    memory_gb: PositiveFloat | None = None
    sleep_memory_gb: NonNegativeFloat | None = None
    min_awake: float = Field(default=20, ge=0, le=86_400)
    default_reward_repo: RankerName | None = None
    kl_limit_s0: PositiveFloat = 0.05  # int8 weights
    kl_limit_q4: PositiveFloat = 0.3  # GPTQ int4
    kl_limit_fp8: PositiveFloat = 0.05  # FP8 weights and activations
    replica_start_timeout: PositiveFloat = 600
    request_timeout: PositiveFloat = 600

    # Flow runs and recovery
    retry_delays: list[PositiveFloat] = [2, 10, 30]
    restart_delays: list[PositiveFloat] = Field(default=[2, 30, 300], min_length=1)
    reconcile_interval: float = Field(default=30, ge=1)
    lease_seconds: float = Field(default=30, ge=1, le=3600)
    stall_timeout: float = Field(default=1800, ge=1)
    warm_starts: bool = True

    # Limits
    max_body_mb: PositiveFloat = 2
    max_upload_mb: PositiveFloat = 512
    max_model_billions: PositiveFloat = 150
    max_live_submissions: PositiveInt = 50
    requests_per_minute: PositiveInt = 60_000
    votes_per_minute: PositiveInt = 120
    max_requests_per_replica: PositiveInt = 144
    battles_per_voter: PositiveInt = 1
    battles_per_address: PositiveInt = 2
    battles_per_developer: PositiveInt = 8

    # Latency profile, family-friendly score and eligibility
    latency_target: PositiveFloat = REFERENCE_LATENCY
    profile_min_samples: PositiveInt = 3
    profile_max_concurrency: int = Field(default=64, ge=1, le=128)
    score_samples: PositiveInt = 32
    score_target_error: PositiveFloat = 0.007
    score_concurrency: int = Field(default=8, ge=1, le=64)
    classifier_repo: Repo | None = None
    classifier_labels: list[str] = []
    check_coherence: bool = True
    friendly_floor: float | None = Field(default=None, gt=0, le=1)
    eligible_output_tokens: PositiveInt = 64
    eligible_battles: int = Field(default=5000, ge=0)

    # Arena and retirement
    leaderboard_interval: float = Field(default=60, ge=1)
    unvoted_battle_ttl: float = Field(default=86_400, ge=1, le=1e9)
    arena_rotation: float = Field(default=300, ge=0)
    anchor: str | None = None
    voter_cap: PositiveFloat | None = None
    ignore_own_votes: bool = False
    retire_quota: PositiveInt = 5000
    retire_keep: PositiveInt = 3
    retire_z: PositiveFloat = 2.7
    retire_min_battles: PositiveInt = 100
    retire_grace: float = Field(default=86_400, ge=0, le=1e9)

    # Reward model training
    reward_base_repo: Repo = "sentence-transformers/all-MiniLM-L6-v2"
    reward_baseline_repo: Repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reward_min_votes: PositiveInt = 200
    reward_epochs: int = Field(default=3, ge=1, le=100)
    reward_learning_rate: float = Field(default=1e-4, gt=0, le=0.1)
    reward_checkpoint_interval: float = Field(default=60, ge=0)

    # Judge
    judge_repo: Repo | None = None
    judge_url: str | None = Field(default=None, pattern=r"^https?://[^\s/]+\S*$")
    judge_model: str | None = None
    judge_key: SecretStr | None = None
    judge_rubric: Rubric | None = None
    judge_limit: int = Field(default=5000, ge=0)
    judge_concurrency: int = Field(default=4, ge=1, le=64)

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

    @field_validator("*", mode="before")
    @classmethod
    def _not_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """Pydantic would read `true` as the number 1."""
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and not isinstance(field.default, bool):
            raise ValueError("should not be true or false")
        return value

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().resolve()

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        origins = [origin.lower().removesuffix("/") for origin in origins]
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^\s/*@?#]+", each) for each in origins):
            raise ValueError('each should be "*", or an origin such as "https://chat.example.com"')
        return origins

    @field_validator("database_url")
    @classmethod
    def _postgresql(cls, url: SecretStr | None) -> SecretStr | None:
        text = url.get_secret_value().strip() if url else None
        if text and not re.fullmatch(r"postgres(ql)?(\+psycopg)?://([^@/]*@)?[^@/]*/[^@]+", text):
            raise ValueError(
                "should be postgresql://USER:PASSWORD@HOST/DATABASE, with any @ or / in the "
                "password written as %40 or %2F"
            )
        return SecretStr(text) if text else None

    @field_validator("encryption_key")
    @classmethod
    def _fernet(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        try:
            Fernet(key.get_secret_value().strip())
        except ValueError:
            raise ValueError("should be 32 bytes in base64: `openssl rand -base64 32`") from None
        return SecretStr(key.get_secret_value().strip())

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        reserved = self.gpu_classes.keys() & {CPU_POOL, LOCAL_GPU_CLASS, "auto", "default"}
        if reserved:
            raise ValueError(f"gpu_classes: the name {min(reserved)!r} is reserved")
        required = ("image", "database_url", "encryption_key", "s3_bucket", "gpu_classes")
        missing = [name for name in required if not getattr(self, name)]
        if self.namespace and missing:
            raise ValueError(f"with a namespace, set {' and '.join(missing)} too")
        return self

    @model_validator(mode="after")
    def _check_prices(self) -> Self:
        classes = [LOCAL_GPU_CLASS, *self.gpu_classes]
        for name in self.gpu_prices.keys() - classes:
            raise ValueError(f"gpu_prices: unknown GPU class {name!r} ({suggest(name, classes)})")
        return self

    @model_validator(mode="after")
    def _check_classifier(self) -> Self:
        if bool(self.classifier_repo) != bool(self.classifier_labels):
            raise ValueError("classifier_repo and classifier_labels must be set together")
        return self

    @model_validator(mode="after")
    def _check_judge(self) -> Self:
        if self.judge_repo and self.judge_url:
            raise ValueError("set judge_repo or judge_url, not both")
        if bool(self.judge_url) != bool(self.judge_model):
            raise ValueError("judge_url and judge_model must be set together")
        if self.judge_key and not re.fullmatch("[!-~]*", self.judge_key.get_secret_value().strip()):
            raise ValueError("judge_key must be printable ASCII without spaces")
        return self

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
