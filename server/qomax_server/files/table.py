"""The interface that every file format implements, and the header logic of grid formats."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from qomax_server.errors import InvalidArgument

MAX_HEADER_ROW_NUMBER = 100
MAX_COLUMN_COUNT = 2**16

type Columns = tuple[str, ...]
type TableRow = tuple[int, Columns, list[Any]]
"""A row's number in the file, its column names, and one cell per column."""


class Table(Protocol):
    """The rows of a file, which can be iterated over repeatedly."""

    row_noun: str
    """What a row number counts, for error messages."""
    delimiter: str | None
    """If set, every cell is text, which may be empty. Otherwise cells are JSON values."""
    has_json_text: bool
    """Whether an export in this format has `params` and `metadata` as JSON text."""

    def __iter__(self) -> Iterator[TableRow]: ...


class Header(NamedTuple):
    row_number: int
    delimiter: str
    cells: list[str]


class HeaderNotFound(InvalidArgument):
    """The file does not have the required columns."""

    def __init__(self, required_columns: Sequence[str], source: str, names: Sequence[str]) -> None:
        super().__init__(
            f"no header has the columns {', '.join(required_columns)}; {source} has "
            f"{list(names[:50])!s:.600}. Name the columns with --arm-column and --reward-column. "
            "If each arm has its own column, list those columns with --wide A,B,C"
        )


def casefold_name(name: str) -> str:
    """Return a key that ignores letter case and surrounding whitespace."""
    return name.strip().casefold()


def count_matching_columns(required_columns: Sequence[str], names: Iterable[str]) -> int:
    """Count the `required_columns` that are in `names`, or nested in one, like `config.model`."""
    keys = set(map(casefold_name, names))
    return sum(
        key in keys or ("." in key and key.partition(".")[0] in keys)
        for key in map(casefold_name, required_columns)
    )


def find_header(
    candidates: Iterable[Header], required_columns: Sequence[str], row_noun: str
) -> Header:
    """Return the first of `candidates` that has `required_columns`."""
    closest_rank = -1, 0
    closest = None
    for header in candidates:
        match_count = count_matching_columns(required_columns, header.cells)
        if match_count == len(required_columns):
            _validate_header(header, f"{row_noun} {header.row_number}")
            return header
        # A title has more words than a header has columns.
        rank = match_count, sum(map(bool, header.cells))
        if rank > closest_rank and header.delimiter != " ":
            closest_rank = rank
            closest = header
    if closest is None:
        raise InvalidArgument("the file is empty")
    raise HeaderNotFound(required_columns, f"{row_noun} {closest.row_number}", closest.cells)


def _validate_header(header: Header, location: str) -> None:
    if len(header.cells) > MAX_COLUMN_COUNT:
        raise InvalidArgument(
            f"{location}: the header has {len(header.cells):,} columns, "
            f"above the limit of {MAX_COLUMN_COUNT:,}"
        )
    if header.cells[0].startswith("\N{BYTE ORDER MARK}"):
        # An optional first column, such as `task`, would be silently ignored.
        raise InvalidArgument(
            f"{location}: the column name {header.cells[0]!r:.60} starts with a byte-order mark; "
            "give --encoding utf-16 instead of utf-16-le or utf-16-be"
        )


def is_data_row(cells: list[str], header_keys: list[str]) -> bool:
    """Return False for an empty row, and for the repeated header of a concatenated file."""
    first_key = cells[0].strip().casefold() if cells else ""
    if first_key and first_key != header_keys[0]:
        return True
    return any(map(str.strip, cells)) and list(map(casefold_name, cells)) != header_keys
