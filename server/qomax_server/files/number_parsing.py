"""Parse numbers that may have a decimal comma and thousands separators."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from qomax_server.errors import InvalidArgument

_FAILURE_PATTERN = re.compile(r"|-?nan|na|#?n/a|none|null|[+-]?inf(inity)?")
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?=[{decimal}]?\d)(\d*|[1-9]\d{{0,2}}([{thousands}\s']\d{{3}})+)"
        rf"([{decimal}]\d*)?(e[+-]?\d+)?"
    )
    for decimal, thousands in (".,", ",.")
}
"""The keys of this and of `_THOUSANDS_PATTERNS` are decimal separators."""
_THOUSANDS_PATTERNS = {decimal: re.compile(rf"[^\de+{decimal}-]") for decimal in _NUMBER_PATTERNS}


def parse_number(cell: str, decimal_separator: str) -> float:
    """Return the value of `cell`, or NaN if it is not a finite number."""
    if not _NUMBER_PATTERNS[decimal_separator].fullmatch(text := _normalize_number(cell)):
        return math.nan
    ungrouped_text = _THOUSANDS_PATTERNS[decimal_separator].sub("", text)
    number = float(ungrouped_text.replace(decimal_separator, "."))
    return number if math.isfinite(number) else math.nan


def is_missing_number(cell: str) -> bool:
    """Return whether `cell` is empty, or a marker such as `NaN` or `N/A`."""
    return bool(_FAILURE_PATTERN.fullmatch(_normalize_number(cell)))


class DecimalFormat(NamedTuple):
    """The decimal separator of a file."""

    separator: str = "."
    source: str = "the format requires"
    """What determined the separator, for error messages."""

    def parse_cell(self, cell: Any) -> float:
        """Return the value of a text or JSON cell, or NaN if it is missing or not finite.

        Raises:
            InvalidArgument: `cell` is neither a number with this separator nor a missing value.
        """
        if (self.separator == "." or type(cell) is not str) and type(cell) is not bool:
            try:
                number = float(cell)
            except OverflowError:
                return math.nan
            except ValueError, TypeError:
                pass
            else:
                return number if math.isfinite(number) else math.nan
        if cell is None:
            return math.nan
        if type(cell) is str:
            separators = _find_separators(cell)
            if self.separator in separators or is_missing_number(cell):
                return parse_number(cell, self.separator)
            if separators:
                raise InvalidArgument(
                    f"{cell!r:.60} is not a number with the decimal separator "
                    f"{self.separator!r}, which {self.source}"
                )
        raise InvalidArgument(f"{cell!r:.60} is not a number; leave it empty if the trial failed")


def detect_decimal_format(
    numbered_cells: Iterable[tuple[int, str]], *, delimiter: str, row_noun: str
) -> DecimalFormat:
    """Return the format of the first cell that is a number with only one decimal separator.

    Args:
        numbered_cells: Pairs of a row number and a cell.
        delimiter: The CSV delimiter, which determines the default separator.
        row_noun: What a row number counts.

    Raises:
        InvalidArgument: The separator is ambiguous.
    """
    # Spreadsheets use semicolons in the locales that have decimal commas.
    default_separator = "," if delimiter == ";" else "."
    other_separator = "." if delimiter == ";" else ","
    first_ambiguity = None
    for number, cell in numbered_cells:
        match _find_separators(cell):
            case [separator]:
                return DecimalFormat(separator, f"{row_noun} {number} has")
            case [_, _] if other_separator in cell and not first_ambiguity:
                first_ambiguity = f"{row_noun} {number}: the {other_separator!r} in {cell!r}"
    if first_ambiguity:  # Every number is valid with both separators, like 12 or 1,234.
        raise InvalidArgument(
            f"{first_ambiguity} may mark decimals or thousands; "
            f"give --decimal '{other_separator}' for decimals, "
            f"or --decimal '{default_separator}' for thousands"
        )
    return DecimalFormat(default_separator, "is the default; give --decimal to change it")


def _find_separators(cell: str) -> list[str]:
    """Return the decimal separators with which `cell` is a number."""
    text = _normalize_number(cell)
    return [decimal for decimal, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(text)]


def _normalize_number(cell: str) -> str:
    # Some MLflow versions escape a negative number with an apostrophe.
    return cell.strip().removeprefix("'").lower().replace("\N{MINUS SIGN}", "-")
