"""Connection code that the examples share."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import httpx

MAX_WAIT_SECONDS = 600


def find_platform() -> tuple[str, str]:
    """Return the API's URL and a key, from PADDOCK_URL and PADDOCK_KEY or from the home folder."""
    home = Path(os.getenv("PADDOCK_HOME") or "~/.paddock").expanduser()
    url_file = home / "url"
    local_url = url_file.read_text() if url_file.exists() else ""
    url = (os.getenv("PADDOCK_URL") or local_url).rstrip("/")
    if not url:
        sys.exit("No platform is running. Run `paddock up`, or set PADDOCK_URL and PADDOCK_KEY.")
    if key := os.getenv("PADDOCK_KEY"):
        return url, key.strip()
    # The local admin key must never be sent to another platform.
    if url != local_url:
        sys.exit(f"Set PADDOCK_KEY to an API key for {url}.")
    return url, (home / "admin.key").read_text().strip()


def call(method: str, path: str, body: object = None) -> Any:
    """Call the API and return its JSON. Retry while the platform is busy; exit on other errors."""
    url, key = find_platform()
    headers = {"Authorization": f"Bearer {key}"}
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while True:
        try:
            response = httpx.request(
                method, url + path, json=body, headers=headers, timeout=MAX_WAIT_SECONDS
            )
        except httpx.TransportError as error:
            sys.exit(f"Cannot reach {url}: {error}")
        if response.is_success:
            return response.json()
        # 429 is a rate limit. 503 usually means that the model's replica is still loading.
        if response.status_code not in (429, 503) or time.monotonic() > deadline:
            sys.exit(f"HTTP {response.status_code}: {response.text}")
        time.sleep(float(response.headers.get("Retry-After", 2)))
