"""Each setting with its default, and the checks of their values."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from cryptography.fernet import Fernet
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    SettingsConfigDict,
)

from domain.deployment.adapter import MAX_ADAPTERS
from domain.deployment.gpus import GpuClass
from domain.deployment.latency import REFERENCE_LATENCY
from domain.deployment.resources import LOCAL_GPU_CLASS, EngineName
from domain.evaluation.judging import Rubric
from domain.submission.spec import RankerName, Repo
from domain.values import suggest

DEFAULT_HOME = Path("~/.paddock")
CPU_POOL = "cpu"
_DNS_LABEL = r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"


class SettingsFields(BaseSettings):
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
    source_cache_gb: NonNegativeFloat = 100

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
    engine: EngineName = "builtin"  # If it is not set, `paddock up` chooses by the GPU.
    slots: PositiveInt | None = None
    memory_gb: PositiveFloat | None = None
    sleep_memory_gb: NonNegativeFloat | None = None
    min_awake: float = Field(default=20, ge=0, le=86_400)
    max_adapters: int = Field(default=MAX_ADAPTERS, ge=0, le=1024)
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
    arena_model: bool = False
    anchor: str | None = None
    voter_cap: PositiveFloat | None = None
    ignore_own_votes: bool = False
    screen_voters: bool | None = None  # If it is not set, it is on for clusters.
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

    @field_validator("*", mode="before")
    @classmethod
    def _not_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """Pydantic would read `true` as the number 1."""
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and field.annotation not in (bool, bool | None):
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
