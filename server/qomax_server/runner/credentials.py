"""Withhold qomax's credentials from the command, and redact them from everything that is stored."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from urllib.parse import unquote

CREDENTIAL_VARIABLES = (
    "QOMAX_TOKEN",
    "QOMAX_SECOND_TOKEN",
    "QOMAX_DB",
    "QOMAX_CLIENT_CERT",
    "QOMAX_CLIENT_KEY",
    "QOMAX_TLS_KEY",
    "PGPASSWORD",
)

_REPLACEMENT = b"[redacted]"
_MIN_SUBSTRING_SECRET_BYTES = 8
"""A shorter secret is redacted only as a whole word, because it also occurs inside other words."""
_JSON_STRING_PATTERN = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_URL_PASSWORD_PATTERN = re.compile(r"://[^:/@]*:([^/]*)@|[?&](?:ssl)?password=([^&]*)")


def remove_credentials(
    environment: Mapping[str, str], passed_variables: Collection[str]
) -> dict[str, str]:
    """Return `environment` without the credential variables, except for `passed_variables`."""
    withheld_variables = set(CREDENTIAL_VARIABLES) - set(passed_variables)
    if not environment.get("QOMAX_DB", "").startswith(("postgres://", "postgresql://")):
        withheld_variables.discard("PGPASSWORD")  # It may be for the command's own database.
    return {name: value for name, value in environment.items() if name not in withheld_variables}


def find_secrets(environment: Mapping[str, str]) -> set[str]:
    """Return the tokens and database passwords in `environment`."""
    secrets = {
        environment.get(name, "") for name in ("QOMAX_TOKEN", "QOMAX_SECOND_TOKEN", "PGPASSWORD")
    }
    for match in _URL_PASSWORD_PATTERN.finditer(environment.get("QOMAX_DB", "")):
        password = match[1] or match[2] or ""
        secrets |= {password, unquote(password)}
    return secrets - {""}


class Redactor:
    """Replaces each occurrence of `secrets` in text with `[redacted]`."""

    def __init__(self, secrets: Iterable[str]) -> None:
        # No match spans lines, so a stream can be flushed at each line feed.
        values = {os.fsencode(line.strip()) for secret in secrets for line in secret.split("\n")}
        alternatives = [
            re.escape(value)
            if len(value) >= _MIN_SUBSTRING_SECRET_BYTES
            else rb"(?<!\w)%b(?!\w)" % re.escape(value)
            for value in sorted(values - {b""}, key=len, reverse=True)
        ]
        self.pattern = re.compile(b"|".join(alternatives) or rb"\A(?!)")
        self.max_secret_bytes = max(map(len, values), default=0)

    def redact_text(self, text: str) -> str:
        data = text.encode(errors="surrogatepass")
        return self.pattern.sub(_REPLACEMENT, data).decode(errors="surrogatepass")

    def redact_json(self, json_text: str) -> str:
        """Redact each string in `json_text`, whichever escape sequences it uses."""
        return _JSON_STRING_PATTERN.sub(
            lambda match: json.dumps(self.redact_text(json.loads(match[0]))), json_text
        )


class RedactingWriter:
    """Redacts a byte stream, including secrets that span chunks, and passes it to `writers`."""

    def __init__(self, redactor: Redactor, writers: Collection[Callable[[bytes], object]]) -> None:
        self._redactor = redactor
        self._writers = writers
        self._previous_byte = b""
        self._pending = b""

    def write(self, chunk: bytes) -> None:
        self._pending += chunk
        # A secret that starts in the last `max_secret_bytes` of a line may be incomplete.
        line_start = self._pending.rfind(b"\n") + 1
        self._flush(max(line_start, len(self._pending) - self._redactor.max_secret_bytes))

    def close(self) -> None:
        """Write the buffered end of the stream."""
        self._flush(len(self._pending))

    def _flush(self, byte_count: int) -> None:
        """Write `byte_count` pending bytes, and the remainder of a secret that starts in them."""
        data = self._previous_byte + self._pending  # The word boundary test needs one more byte.
        start = len(self._previous_byte)
        end = start + byte_count
        output = bytearray()
        if self._redactor.max_secret_bytes:
            for match in self._redactor.pattern.finditer(data, start):
                if match.start() >= end:
                    break
                output += data[start : match.start()] + _REPLACEMENT
                start = match.end()
        end = max(start, end)
        output += data[start:end]
        self._previous_byte = data[max(0, end - 1) : end]
        self._pending = data[end:]
        for write in self._writers:
            write(bytes(output))
