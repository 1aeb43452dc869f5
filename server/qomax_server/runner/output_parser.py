"""Parse the reward from a command's output incrementally, in bounded memory."""

import math
import re
from collections import deque
from typing import Any

from qomax_server import formatting
from qomax_server.runner.json_result import parse_json_object, parse_reward_field
from qomax_server.runner.number_formats import (
    OVERWRITE_HINT,
    RewardParseError,
    find_number,
    parse_number,
)
from qomax_server.runner.reward_pattern import RewardPattern, get_capture_span
from qomax_server.runner.terminal import OVERWRITE_MARKER, TerminalRenderer

_MAX_TAIL_BYTES = 1000
_MAX_TAIL_LINE_COUNT = 10
_MAX_TAIL_LINE_LENGTH = 300
_MAX_UNTERMINATED_BYTES = 2**16

_NUMBER_PREFIX_PATTERN = re.compile(r"([\d.+-]|\d[,e])\Z", re.I)
_NUMBER_SUFFIX_PATTERN = re.compile(r"([.,']?|\.?[ed][+-]?)\d", re.I)


class OutputTail:
    """Buffers the end of an output stream, for a trial's failure reason."""

    def __init__(self) -> None:
        self._buffer = b""

    def write(self, chunk: bytes) -> None:
        self._buffer = (self._buffer + chunk)[-_MAX_TAIL_BYTES:]

    def get_lines(self) -> list[str]:
        """Return the last non-blank lines, truncated and with control characters escaped."""
        rendered_lines: list[str] = []
        renderer = TerminalRenderer(on_lines=rendered_lines.extend)
        renderer.write(self._buffer)
        renderer.close()
        lines = [line.expandtabs() for line in rendered_lines if line.strip()]
        return [
            formatting.escape_and_truncate(line, _MAX_TAIL_LINE_LENGTH)
            for line in lines[-_MAX_TAIL_LINE_COUNT:]
        ]


class RewardParser:
    """Parses the last non-blank line, or the last match of `pattern` within a line."""

    def __init__(
        self,
        pattern: re.Pattern[str] | None = None,
        *,
        reward_key: str = "reward",
        stream_name: str = "standard output",
    ) -> None:
        self._pattern = RewardPattern(pattern) if pattern else None
        self._reward_key = reward_key
        self._stream_name = stream_name
        self._renderer = TerminalRenderer(on_lines=self._update_reward_line)
        self._unterminated_line = bytearray()
        self._is_line_partly_rendered = False
        self.reward_line = ""
        """The last line so far that can contain the reward."""
        self.json_fields: dict[str, Any] = {}
        """The JSON object on the last line, once `parse_reward` has returned or raised."""

    def write(self, chunk: bytes) -> None:
        if line_end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
            self._renderer.write(bytes(self._unterminated_line) + chunk[:line_end])
            self._unterminated_line.clear()
            self._is_line_partly_rendered = False
        self._unterminated_line += chunk[line_end:]
        if len(self._unterminated_line) > _MAX_UNTERMINATED_BYTES:
            self._renderer.write(bytes(self._unterminated_line))
            self._unterminated_line.clear()
            self._is_line_partly_rendered = True

    def parse_reward(self, *, is_truncated: bool = False) -> float:
        """Return the reward, which may be NaN or infinite. Call this once, after the last `write`.

        Args:
            is_truncated: Whether the command was terminated. An unterminated last line is then
                ignored, because it may be the first digits of a number.

        Raises:
            RewardParseError: The output contains no reward, or an ambiguous one.
        """
        if not is_truncated:
            self._renderer.write(bytes(self._unterminated_line))
        elif self._is_line_partly_rendered:
            self._renderer.write(b"\x1b[2K")  # Erases the line.
        self._renderer.close()
        line = self.reward_line
        if self._pattern:
            if not line:
                source = self._pattern.regex.pattern
                raise RewardParseError(
                    f"--pattern '{source}' matches no line of {self._stream_name}"
                )
            return _parse_last_match(self._pattern, line.replace("\N{MINUS SIGN}", "-"))
        if not line:
            raise RewardParseError(f"nothing was printed to {self._stream_name}")
        if line.lstrip().startswith("{"):
            self.json_fields = parse_json_object(line)
            return parse_reward_field(self.json_fields, self._reward_key)
        hint = "; print only the reward, or pass --pattern"
        if line.rstrip().endswith("}"):
            hint = "; print JSON as one line of at most 1 MiB, with no other text"
        return parse_number(line, source="the last line", hint=hint)

    def _update_reward_line(self, lines: list[str]) -> None:
        for line in reversed(lines):
            if line.strip() and (
                not self._pattern or self._pattern.has_value(line.replace("\N{MINUS SIGN}", "-"))
            ):
                self.reward_line = line
                return


def _parse_last_match(pattern: RewardPattern, line: str) -> float:
    """Parse the last match in `line`, unless a value that `pattern` does not match follows it."""
    source = pattern.regex.pattern
    capture = ""
    capture_end = 0
    if matches := deque(pattern.regex.finditer(line), maxlen=1):
        capture = _extract_capture(matches[0])
        capture_end = get_capture_span(matches[0])[1] if capture else matches[0].end()
    value = pattern.find_unmatched_value(line, start=capture_end)
    if value is None:
        hint = r"; capture only the number, as with ([-+.\deE]+)"
        return parse_number(capture, source="the --pattern match", hint=hint, is_capture=True)
    if (number := find_number(value)) is not None and not math.isfinite(number):
        return number
    raise RewardParseError(
        f"--pattern '{source}' does not match the last value, {value!r:.80}, in {line!r:.120}; "
        r"capture the whole value, as with \s*(\S+)"
    )


def _extract_capture(match: re.Match[str]) -> str:
    """Return the first group of `match`, or all of it if the pattern has no group.

    Raises:
        RewardParseError: The capture is a substring of a number, such as the 7.5 of -7.5e-05.
    """
    start, end = get_capture_span(match)
    if start < 0:
        return ""
    capture = match.string[start:end]
    prefix = match.string[max(0, start - 2) : start]
    suffix = match.string[end:]
    if prefix.endswith(OVERWRITE_MARKER) or suffix.startswith(OVERWRITE_MARKER):
        context = match.string[max(0, start - 20) : end + 20]
        raise RewardParseError(
            f"--pattern matched {capture!r:.80} in {context!r:.120}{OVERWRITE_HINT}"
        )
    # A literal comma that the pattern matches next to its group is a field separator.
    if "," in match.re.pattern:
        prefix = "" if start > match.start() and prefix.endswith(",") else prefix
        suffix = "" if end < match.end() and suffix.startswith(",") else suffix
    if (_NUMBER_PREFIX_PATTERN.search(prefix) and not capture[:1].isspace()) or (
        _NUMBER_SUFFIX_PATTERN.match(suffix) and not capture[-1:].isspace()
    ):
        context = match.string[max(0, start - 20) : end + 20]
        raise RewardParseError(
            f"--pattern matched {capture!r:.80}, which is only part of a number in "
            rf"{context!r:.120}; capture the whole number, as with (\S+)"
        )
    return capture
