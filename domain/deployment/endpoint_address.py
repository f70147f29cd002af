"""An endpoint's URL and key, and which parts of them are secret."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable
from typing import Annotated
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from pydantic import AfterValidator, Field, HttpUrl, SecretStr

from domain.values import Value

MASK = "***"
MIN_SECRET_LENGTH = 8  # A shorter value, such as `ollama` or `1`, also occurs in ordinary text.
_WORD = re.compile("[A-Za-z][a-z]{,14}")


def _http_url(url: str) -> str:
    """The errors never quote the URL, which may hold a secret."""
    url = url.strip()
    try:
        HttpUrl(url)
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch("[!-~]+", url):
        raise ValueError("should be an http or https URL, such as http://localhost:11434/v1")
    if "#" in url or "@" in parts.path:
        raise ValueError("write any #, @ or / in its login or query as %23, %40 or %2F")
    return url


def _header_safe(key: SecretStr | None) -> SecretStr | None:
    text = key.get_secret_value().strip() if key else ""
    if not re.fullmatch("[!-~]*", text):
        raise ValueError("should be printable ASCII without spaces")
    return SecretStr(text) if text else None


Url = Annotated[str, Field(max_length=2000), AfterValidator(_http_url)]
ApiKey = Annotated[SecretStr | None, AfterValidator(_header_safe)]


class Address(Value):
    url: str = Field(repr=False)
    api_key: SecretStr | None = None

    @property
    def key(self) -> str:
        return self.api_key.get_secret_value().strip() if self.api_key else ""

    @property
    def has_login(self) -> bool:
        return "@" in urlsplit(self.url).netloc

    @property
    def has_key_in_path(self) -> bool:
        return MASK in urlsplit(self.masked).path

    @property
    def masked(self) -> str:
        """The URL without its login, its query and the key."""
        parts = urlsplit(self.url)
        host = parts.netloc.rpartition("@")[2]
        return parts._replace(
            netloc=f"{MASK}@{host}" if self.has_login else host,
            path=self.redact(parts.path),
            query=MASK if parts.query else "",
        ).geturl()

    @property
    def secrets(self) -> list[str]:
        """Every spelling in which a server could echo a secret, longest first."""
        parts = urlsplit(self.url)
        values = [self.key, *(value for _, value in parse_qsl(parts.query))]
        values += re.findall("[^&=]+(?=&|$)", parts.query)  # as they were written
        if self.has_login:
            login = [unquote(part or "") for part in (parts.username, parts.password)]
            values += [login[1] or login[0], b64encode(":".join(login).encode()).decode()]
        spellings = set()
        for value in values:
            if len(value) >= MIN_SECRET_LENGTH:
                in_json = json.dumps(value)[1:-1]
                spellings |= {value, quote(value, safe=""), in_json, in_json.replace("/", r"\/")}
        return sorted(spellings, key=len, reverse=True)

    @property
    def secrets_in_replies(self) -> list[str]:
        """Without plain words, which a model writes too: a key `anything`, or `?env=production`."""
        return [secret for secret in self.secrets if not _WORD.fullmatch(secret)]

    def redact(self, text: str) -> str:
        return without_secrets(text, self.secrets)


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text
