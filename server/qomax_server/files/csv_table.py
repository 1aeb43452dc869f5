"""Read a CSV file with any common delimiter."""

import csv
import itertools
from collections.abc import Callable, Iterator, Sequence

from qomax_server.errors import InvalidArgument
from qomax_server.files.io import MAX_LINE_CHARACTERS
from qomax_server.files.table import (
    MAX_HEADER_ROW_NUMBER,
    Header,
    TableRow,
    casefold_name,
    find_header,
    is_data_row,
)

_MAX_ROW_CHARACTERS = MAX_LINE_CHARACTERS

csv.field_size_limit(MAX_LINE_CHARACTERS)  # Metadata can exceed the default limit.


class CSVTable:
    """A CSV file whose header is the first line that has `required_columns`.

    Each call of `open_lines` must return a new iterator over the lines of the file.
    """

    row_noun = "line"
    has_json_text = True

    def __init__(
        self, open_lines: Callable[[], Iterator[str]], required_columns: Sequence[str]
    ) -> None:
        self._open_lines = open_lines
        self._required_columns = required_columns
        self._header = find_header(self._generate_headers(), required_columns, self.row_noun)
        self.delimiter: str | None = self._header.delimiter

    def __iter__(self) -> Iterator[TableRow]:
        header_line_number, delimiter, header = self._header
        line_number = header_line_number + 1
        row_length = 0

        def read_row_lines() -> Iterator[str]:
            """Limit the size of a row, whose quoted cells can span any number of lines."""
            nonlocal row_length
            for line in itertools.islice(self._open_lines(), header_line_number, None):
                row_length += len(line)
                if row_length > _MAX_ROW_CHARACTERS:
                    raise csv.Error(
                        f"the row exceeds the limit of {_MAX_ROW_CHARACTERS / 2**20:g} MiB"
                    )
                yield line

        reader = csv.reader(
            read_row_lines(), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        columns = tuple(map(str.strip, header))
        header_keys = list(map(casefold_name, columns))
        column_count = len(columns)
        has_rows = False
        try:
            for cells in reader:
                row_length = 0
                if is_data_row(cells, header_keys):
                    if len(cells) != column_count:
                        cells = self._fit_row(line_number, cells, header_keys)
                    has_rows = True
                    yield line_number, columns, cells
                line_number = header_line_number + reader.line_num + 1
        except csv.Error as error:
            raise InvalidArgument(f"line {line_number}: {error}; check its quotes") from None
        if not has_rows:
            raise InvalidArgument(
                f"there are no rows below the header in line {header_line_number}"
            )

    def _generate_headers(self) -> Iterator[Header]:
        # Spaces are tried last, because they also separate the words of a title.
        for delimiters in (",;\t|", " "):
            lines = itertools.islice(self._open_lines(), MAX_HEADER_ROW_NUMBER)
            for line_number, line in enumerate(lines, start=1):
                for delimiter in delimiters:
                    [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
                    yield Header(line_number, delimiter, cells)

    def _fit_row(self, line_number: int, cells: list[str], header_keys: list[str]) -> list[str]:
        """Add or remove trailing empty cells, so that there is one cell per column."""
        column_count = len(header_keys)
        if any(map(str.strip, cells[column_count:])):
            raise InvalidArgument(
                f"line {line_number}: {cells!s:.200} has more cells than the header's "
                f"{column_count}; quote each value that contains {self.delimiter!r}"
            )
        missing_keys = header_keys[len(cells) :]
        for column in self._required_columns:
            if casefold_name(column) in missing_keys:
                raise InvalidArgument(
                    f"line {line_number}: {cells!s:.200} ends before the column {column!r}"
                )
        return cells[:column_count] + [""] * len(missing_keys)
