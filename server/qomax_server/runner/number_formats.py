"""Parse one number, in the forms in which programs print it."""

import re

from qomax_server import formatting
from qomax_server.runner.terminal import OVERWRITE_MARKER

OVERWRITE_HINT = (
    f"; the digits after {OVERWRITE_MARKER} remain from overwritten text, "
    r"so erase the line with \033[K or print a line feed first"
)

_NUMBER_REGEX = r"(?P<number>[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+|d[+-]\d+)?|nan|inf(inity)?))"
_SCALAR_TYPE_REGEX = r"(tensor|array|tf\.Tensor|np\.(float|u?int)\d+)\("
_LINE_PATTERNS = tuple(
    re.compile(regex, re.IGNORECASE | re.ASCII)
    for regex in (
        _NUMBER_REGEX,
        rf"\[1\] +{_NUMBER_REGEX}",  # R prints the index of a vector's first element.
        rf"{_SCALAR_TYPE_REGEX}{_NUMBER_REGEX}(, \w+=.*)?\)",
    )
)
# Only closing punctuation may follow: an opening bracket may start a list, a comma before a digit
# may be part of the number, and a unit or a percent sign changes its value.
_CAPTURE_PATTERNS = (
    *_LINE_PATTERNS,
    re.compile(
        rf"""(["']|{_SCALAR_TYPE_REGEX})?{_NUMBER_REGEX}[\])}}"',;|]*(?<!\.)\.?""",
        re.IGNORECASE | re.ASCII,
    ),
)


class RewardParseError(Exception):
    """The output contains no unambiguous reward. The message gives the cause."""


def find_number(text: str, *, is_capture: bool = False) -> float | None:
    """Return the number that `text` is, or None. A pattern's capture may end in punctuation."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    for pattern in _CAPTURE_PATTERNS if is_capture else _LINE_PATTERNS:
        if match := pattern.fullmatch(text):
            return float(match["number"].lower().replace("d", "e"))  # Fortran's exponent is D.
    return None


def parse_number(text: str, *, source: str, hint: str = "", is_capture: bool = False) -> float:
    """Parse `text` as `find_number` does. `source` and `hint` start and end the error message."""
    if (number := find_number(text, is_capture=is_capture)) is not None:
        return number
    text = text.strip()
    if re.fullmatch(r"[+-]?[\d.]*,[\d,.]+\W*", text[:80]):
        hint = "; a comma may be a decimal, thousands or list separator, so use the format 1234.5"
    elif OVERWRITE_MARKER in text:
        hint = OVERWRITE_HINT
    raise RewardParseError(
        f"{source}, {formatting.escape_and_truncate(text, 80)!r}, is not one number{hint}"
    )
