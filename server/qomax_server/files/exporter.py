"""Write pages of export columns as CSV or JSON Lines, in UTF-8."""

import re
from collections.abc import Iterable, Sequence
from typing import IO, Any

import msgspec

from qomax_server.files.csv_escaping import escape_formula
from qomax_server.files.export_columns import (
    TRIAL_SCHEMA,
    Columns,
    ColumnType,
    Schema,
    format_times,
)
from qomax_server.files.flat_columns import format_value

_TRIAL_ID = re.compile(r"\d+-[0-9a-f]{12}")
_CSV_SPECIAL_CHARACTER = re.compile(r'[",\r\n]')


def write_json_lines(schema: Schema, pages: Iterable[Columns], file: IO[bytes]) -> None:
    """Write one object per trial. It has only those flat keys that the trial has."""
    name_by_field = {f"field_{index}": name for index, name in enumerate(schema)}
    row_type = msgspec.defstruct(
        "Row",
        [
            field if name in TRIAL_SCHEMA else (field, Any, None)
            for field, name in name_by_field.items()
        ],
        rename=name_by_field,
        omit_defaults=True,
        gc=False,
    )
    encoder = msgspec.json.Encoder()
    for page in pages:
        columns = [_convert_for_json(page[name], schema[name]) for name in schema]
        file.write(encoder.encode_lines(map(row_type, *columns, strict=True)))


def write_csv(schema: Schema, pages: Iterable[Columns], file: IO[bytes]) -> None:
    """Write a header and one row per trial.

    `csv.writer` inspects every character of every number, which would double the time.
    """
    _write_csv_rows([map(_format_text_cell, schema)], file)
    for page in pages:
        columns = [_format_cells(page[name], schema[name]) for name in schema]
        _write_csv_rows(zip(*columns, strict=True), file)


def _convert_for_json(values: Any, column_type: ColumnType) -> Iterable[object]:
    if column_type == "time":
        return format_times(values, missing=None)
    if column_type == "json":
        # JSON text can contain a line break only as whitespace between tokens.
        return [
            msgspec.Raw(text.replace("\n", " ").replace("\r", " ")) if text else {}
            for text in values
        ]
    return list(values)


def _write_csv_rows(rows: Iterable[Iterable[Any]], file: IO[bytes]) -> None:
    file.write("\r\n".join([*map(",".join, rows), ""]).encode())


def _format_cells(values: Any, column_type: ColumnType) -> Sequence[str | None]:
    match column_type:
        case "time":
            return format_times(values, missing="")
        case "int" | "float":
            # This is five times faster than `repr`, and equally exact.
            cells = msgspec.json.encode(values).decode()[1:-1].replace("null", "").split(",")
            return cells if values else []
        case "id":
            return [
                (text if _TRIAL_ID.fullmatch(text) else _format_text_cell(text)) if text else ""
                for text in values
            ]
        case "text" | "json":
            cell_by_text = {text: _format_text_cell(text) for text in set(values)}
            return list(map(cell_by_text.get, values))
        case "bool" | "mixed":
            return [
                format_value(value)
                if isinstance(value, int | float)
                else _format_text_cell(value and format_value(value))
                for value in values
            ]


def _format_text_cell(text: str | None) -> str:
    if not text:
        return ""
    text = escape_formula(text)
    return '"' + text.replace('"', '""') + '"' if _CSV_SPECIAL_CHARACTER.search(text) else text
