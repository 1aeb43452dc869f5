r"""Find values that are in the position of the reward, but that `--pattern` does not match.

`loss=([\d.]+)` does not match `loss=nan` or `loss=-0.3`. Without this check, its last match would
be the loss of an earlier step.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

_UNSIGNED_REGEX = r"(?:\d+\.?\d*|\.\d+)"
_EXPONENT_REGEX = r"[ed][+-]?\d+"
_NON_FINITE_REGEX = r"(?:nan|inf(?:inity)?|∞)(?![a-z])"
_MISSING_VALUE_REGEX = r"(?:none|null|n/?a|\*{3,})(?![a-z])"
_ANY_VALUE_REGEX = (
    rf"(?i:[ \t]*(?<![a-z\d.])[+-]?"
    rf"(?:{_UNSIGNED_REGEX}(?:{_EXPONENT_REGEX})?|{_NON_FINITE_REGEX}|{_MISSING_VALUE_REGEX}))"
)
_SPECIAL_NUMBER_PATTERN = re.compile(
    rf"(?=[\d.+\-ni∞])(?<![\w.])(?:[+-]?{_NON_FINITE_REGEX}"
    rf"|[+-]?{_UNSIGNED_REGEX}{_EXPONENT_REGEX}|[+-]{_UNSIGNED_REGEX})",
    re.I,
)
"""Matches a non-finite number, or one with an exponent or a sign."""
_REGEX_TOKEN_REGEX = r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?#[^)]*\)|(?P<group>\((?!\?)|\(\?P<\w+>)"
"""Matches an escape, a character class, a comment or the start of a capturing group."""


class RewardPattern:
    """The regular expression of `--pattern`, with a variant that captures any number."""

    def __init__(self, regex: re.Pattern[str]) -> None:
        self.regex = regex
        self._relaxed_regex = _relax_first_group(regex)
        self._required_text = _find_required_text(regex)

    def has_value(self, line: str) -> bool:
        """Return whether `line` matches, or would match with another number format."""
        if self._required_text not in line:
            return False
        return bool(self.regex.search(line)) or self.find_unmatched_value(line) is not None

    def find_unmatched_value(self, line: str, start: int = 0) -> str | None:
        """Return a value at or after index `start` that would match in another number format."""
        spans = [span for span in self._generate_value_spans(line) if span[0] >= start]
        return line[slice(*max(spans))].strip() if spans else None

    def _generate_value_spans(self, line: str) -> Iterator[tuple[int, int]]:
        variants = [line]
        # Other fields may be special too, as in `loss=nan accuracy=nan`. Replace each special
        # number with an integer and a decimal of the same length, so that indices stay valid.
        if _SPECIAL_NUMBER_PATTERN.search(line):
            for suffix in ("", ".0"):
                variant = _replace_special_numbers(line, suffix)
                variants.append(variant)
                yield from map(get_capture_span, self.regex.finditer(variant))
        if self._relaxed_regex:
            for variant in variants:
                for match in self._relaxed_regex.finditer(variant):
                    # A pattern without context, such as `(\d+\.\d+)`, selects by number format.
                    if match[0] != match[1] or match[0].strip() == variant.strip():
                        yield match.span(1)


def get_capture_span(match: re.Match[str]) -> tuple[int, int]:
    """Return the span of the first group of `match`, or of all of it if there is no group."""
    return match.span(min(1, match.re.groups))


def _replace_special_numbers(line: str, suffix: str) -> str:
    return _SPECIAL_NUMBER_PATTERN.sub(
        lambda match: (suffix if len(match[0]) > len(suffix) else "").rjust(len(match[0]), "0"),
        line,
    )


def _find_required_text(regex: re.Pattern[str]) -> str:
    """Return the letters that start every match of `regex`, or "" if they are not known."""
    if "|" in regex.pattern or regex.flags & (re.IGNORECASE | re.VERBOSE):
        return ""
    match = re.match(r"\^?([A-Za-z_]+)(?![?*{(])", regex.pattern)
    return match[1] if match else ""


def _relax_first_group(regex: re.Pattern[str]) -> re.Pattern[str] | None:
    """Return `regex` with any value as an alternative in its first group, if it has a group."""
    source = regex.pattern
    verbose_comment_regex = "|#[^\n]*" if regex.flags & re.VERBOSE else ""
    for token in re.finditer(_REGEX_TOKEN_REGEX + verbose_comment_regex, source, re.DOTALL):
        if token["group"]:
            relaxed_source = f"{source[: token.end()]}{_ANY_VALUE_REGEX}|{source[token.end() :]}"
            with suppress(re.PatternError):  # A group in a lookbehind must have a fixed width.
                return re.compile(relaxed_source, regex.flags)
            break
    return None
