"""Support for Windows, and for locales whose encoding is not UTF-8."""

import io
import signal
import sys
from typing import Any

import click


def require_unix(feature: str) -> None:
    """Raise `ClickException` on a platform without Unix signals, such as Windows."""
    if not hasattr(signal, "SIGHUP"):
        raise click.ClickException(
            f"{feature} needs Unix, such as Linux, macOS or WSL; on Windows, use the SDK or "
            "`qomax next` and `qomax report` with a server on another machine"
        )


def escape_unencodable_output() -> None:
    """Make standard output escape the characters that its encoding lacks, instead of raising."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")


def decode_argument(value: Any) -> Any:
    """Decode a string, or a tuple of strings, as UTF-8 if the locale's encoding is ASCII."""
    if type(value) is tuple:
        return tuple(map(decode_argument, value))
    if isinstance(value, str) and sys.getfilesystemencoding() == "ascii":
        return value.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return value
