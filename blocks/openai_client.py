"""The `openai` client, set up for third-party endpoints. It is slow to import."""

import httpx2
import openai
from openai.types.chat import ChatCompletion

MAX_RETRIES = 6  # for connection errors, timeouts and 5xx responses


class EndpointClient(openai.OpenAI):
    """Ignores the `OPENAI_*` credentials, which are meant for another server."""

    def __init__(self, url: str, key: str, timeout: float) -> None:
        base_url = httpx2.URL(url)
        super().__init__(
            api_key="unused",  # The library requires one. `complete` sets the header instead.
            base_url=base_url.copy_with(query=None),
            default_query=dict(base_url.params),
            timeout=timeout,
            max_retries=MAX_RETRIES,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        self._authorization = f"Bearer {key}" if key else openai.omit

    def complete(self, body: dict[str, object]) -> ChatCompletion:
        headers = {"Authorization": self._authorization}
        return self.post(
            "/chat/completions", body=body, cast_to=ChatCompletion, options={"headers": headers}
        )

    def retry_after(self, response: httpx2.Response) -> float | None:
        """The seconds that the response asks to wait, if it says."""
        return self._parse_retry_after_header(response.headers)

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        """Leaves out the organization, project and custom headers of the environment."""
        return {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": self.user_agent,
        }

    def _should_retry(self, response: httpx2.Response) -> bool:
        """Leaves rate limits to the caller: the library's wait is silent and pauses one thread."""
        return not is_rate_limit(response) and super()._should_retry(response)


def is_rate_limit(response: httpx2.Response) -> bool:
    if response.status_code == 503:
        return "Retry-After" in response.headers
    return response.status_code == 429
