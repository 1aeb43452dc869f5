"""Read JSON Lines, or a JSON array of objects."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from qomax_server.errors import InvalidArgument
from qomax_server.files.cell_parsing import parse_json
from qomax_server.files.table import TableRow

MAX_ARRAY_CHARACTERS = 2**26
"""Unlike JSON Lines, an array is held in memory."""

LAYOUT_ADVICE = (
    "the file must be an array of objects, or have one object per line, "
    'as pandas writes with to_json(orient="records")'
)


class JSONLinesTable:
    """A file with one JSON object per line. `open_lines` must return a new iterator each time."""

    row_noun = "line"
    delimiter: str | None = None
    has_json_text = False

    def __init__(self, open_lines: Callable[[], Iterator[str]]) -> None:
        self._open_lines = open_lines

    def __iter__(self) -> Iterator[TableRow]:
        for line_number, line in enumerate(self._open_lines(), start=1):
            try:
                fields = parse_json(line)
            except (ValueError, RecursionError) as error:
                if line.isspace():
                    continue
                raise InvalidArgument(
                    f"line {line_number} is not one JSON object ({getattr(error, 'msg', error)}); "
                    f"{LAYOUT_ADVICE}"
                ) from None
            yield _convert_object(self.row_noun, line_number, fields)


class JSONArrayTable:
    """A JSON array of objects."""

    row_noun = "object"
    delimiter: str | None = None
    has_json_text = False

    def __init__(self, text: str) -> None:
        try:
            self._objects = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"the file is not valid JSON: {error}") from None

    def __iter__(self) -> Iterator[TableRow]:
        for number, fields in enumerate(self._objects, start=1):
            yield _convert_object(self.row_noun, number, fields)


def _convert_object(row_noun: str, number: int, fields: Any) -> TableRow:
    if type(fields) is not dict:
        raise InvalidArgument(f"{row_noun} {number} is {fields!r:.60}, but {LAYOUT_ADVICE}")
    return number, tuple(fields), list(fields.values())
