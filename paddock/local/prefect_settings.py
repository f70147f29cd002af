"""Prefect's configuration on one machine."""

from pathlib import Path

from blocks.host.secret_files import prefect_login

READY_SECONDS = 1800  # how long a deployment counts as ready after the runner's last poll
_SERVICES = "PREFECT_SERVER_SERVICES"


def variables(home: Path, url: str) -> dict[str, str]:
    """The environment variables for Prefect's server, the runner and the flows."""
    login = prefect_login(home).get_secret_value()
    return {
        "PREFECT_API_AUTH_STRING": login,
        "PREFECT_SERVER_API_AUTH_STRING": login,
        "PREFECT_API_URL": f"{url}/api",
        "PREFECT_HOME": str(home / "prefect"),
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "prefect" / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": url,
        "PREFECT_RUNNER_POLL_FREQUENCY": "1",
        "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "3",
        # With the default in-memory storage, a restart would leak concurrency slots permanently.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": (
            "prefect.server.concurrency.lease_storage.filesystem"
        ),
        # A request that waits for SQLite's write lock holds a connection. Reads must still get one.
        "PREFECT_SERVER_DATABASE_SQLALCHEMY_MAX_OVERFLOW": "-1",
        # Recording task runs one at a time (the default) takes half of the server's time.
        f"{_SERVICES}_TASK_RUN_RECORDER_BATCH_SIZE": "200",
        f"{_SERVICES}_TASK_RUN_RECORDER_FLUSH_INTERVAL": "3",
        # How long history is kept.
        f"{_SERVICES}_DB_VACUUM_ENABLED": "events,flow_runs",
        f"{_SERVICES}_DB_VACUUM_RETENTION_PERIOD": "P7D",
        "PREFECT_SERVER_EVENTS_RETENTION_PERIOD": "P1D",
        # These loops run every 5 to 20 s by default, which is most of an idle server's work.
        "PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY": "PT1M",
        f"{_SERVICES}_CLEANUP_RECONCILER_LOOP_SECONDS": "60",
        f"{_SERVICES}_FOREMAN_DEPLOYMENT_LAST_POLLED_TIMEOUT_SECONDS": str(READY_SECONDS),
        f"{_SERVICES}_FOREMAN_LOOP_SECONDS": "60",
        f"{_SERVICES}_LATE_RUNS_LOOP_SECONDS": "60",
        f"{_SERVICES}_PAUSE_EXPIRATIONS_LOOP_SECONDS": "60",
        f"{_SERVICES}_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "30",
    }
