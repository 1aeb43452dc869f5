"""Expand the `params` and `metadata` columns of an export to one column per key."""

import json
import math
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Raw

from qomax._converters import encode_json
from qomax_server.errors import InvalidArgument
from qomax_server.files.export_columns import TRIAL_SCHEMA, Columns, ColumnType, Schema

MAX_FLAT_COLUMN_COUNT = 1000

# A spreadsheet may split a header at a semicolon, and parse the rest as a formula. The JSON
# encoder rejects a field name with a quote or a backslash, and readers strip trailing spaces.
_VALID_KEY = re.compile(r'[^;"\\]{0,256}(?<! )')
_MAX_EXACT_INTEGER = 2**53
_TYPE_BY_CLASS: frozendict[type, ColumnType] = frozendict(
    {str: "text", int: "int", float: "float", bool: "bool"}
)


@contextmanager
def flatten_pages(pages: Iterable[Columns]) -> Iterator[tuple[Schema, Iterator[Columns]]]:
    """Yield the flat schema, and pages that have all of its columns.

    The schema depends on every page, so the pages wait in an anonymous temporary file.

    Raises:
        InvalidArgument: There are more than `MAX_FLAT_COLUMN_COUNT` keys.
    """
    type_by_name: dict[str, ColumnType] = {}
    page_count = 0
    with tempfile.TemporaryFile() as spool:
        for page in pages:
            cells_by_name: dict[str, dict[int, Any]] = {}
            page["params"] = list(
                map(_add_optuna_params, page["params"], page["metadata"], strict=True)
            )
            for source in ("params", "metadata"):
                page[source] = [
                    text and _extract_cells(source, text, row_index, cells_by_name)
                    for row_index, text in enumerate(page[source])
                ]
            for name, cells in cells_by_name.items():
                type_by_name[name] = _infer_type(cells.values(), type_by_name.get(name))
            _validate_column_count(type_by_name)
            pickle.dump((page, cells_by_name), spool)
            page_count += 1
        names = sorted(type_by_name, key=lambda name: name.startswith("metadata."))

        def read_pages() -> Iterator[Columns]:
            spool.seek(0)
            for _ in range(page_count):
                page, cells_by_name = pickle.load(spool)
                row_indexes = range(len(page["id"]))
                for name in names:
                    page[name] = list(map(cells_by_name.get(name, {}).get, row_indexes))
                yield page

        yield {**TRIAL_SCHEMA, **{name: type_by_name[name] for name in names}}, read_pages()


def format_value(value: object) -> str:
    """Return a value of a `mixed` column as text: a string as it is, and any other as JSON."""
    if isinstance(value, Raw):
        return bytes(value).decode()
    return value if isinstance(value, str) else json.dumps(value)


def coerce_flat_columns(page: Columns, schema: Schema) -> None:
    """Give each flat column one type. A value that changes type is also kept in its JSON column."""
    values_by_cell: dict[tuple[str, int], dict[str, Any]] = {}
    for name, column_type in schema.items():
        source, is_flat, key = name.partition(".")
        if not is_flat or column_type not in ("float", "mixed"):
            continue
        inexact_types = (int,) if column_type == "float" else (int, float)
        for row_index, value in enumerate(page[name]):
            if isinstance(value, inexact_types):
                values_by_cell.setdefault((source, row_index), {})[key] = value
            if column_type == "mixed" and value is not None:
                page[name][row_index] = format_value(value)
    for (source, row_index), values in values_by_cell.items():
        remainder = json.loads(page[source][row_index] or "{}")
        page[source][row_index] = encode_json(source, remainder | values)


def _add_optuna_params(params_text: str | None, metadata_text: str | None) -> str | None:
    """Add the parameters that `qomax.optuna` stores in the metadata."""
    if not metadata_text or '"optuna"' not in metadata_text:
        return params_text
    match json.loads(params_text or "{}"), json.loads(metadata_text):
        case dict(constants), {"params": dict(values), "optuna": {"distributions": _}}:
            return encode_json("params", constants | values)
    return params_text


def _extract_cells(
    source: str, json_text: str, row_index: int, cells_by_name: dict[str, dict[int, Any]]
) -> str | None:
    """Add one row's values to `cells_by_name`. Return those that no cell keeps exactly, as JSON."""
    values = json.loads(json_text)
    if not isinstance(values, dict):
        return json_text
    remainder = {}
    for key, value in values.items():
        has_column = _is_valid_key(key)
        if not (has_column and _is_scalar(value)):
            remainder[key] = value
            if not has_column or source == "metadata" or value is None:
                continue
            value = value if value == "" else Raw(encode_json(source, value))
        cells_by_name.setdefault(f"{source}.{key}", {})[row_index] = value
    _validate_column_count(cells_by_name)
    return encode_json(source, remainder) if remainder else None


def _is_valid_key(key: str) -> bool:
    return key.isprintable() and _VALID_KEY.fullmatch(key) is not None


def _is_scalar(value: object) -> bool:
    if isinstance(value, str):
        # An empty cell means no value, and UTF-8 cannot encode a lone surrogate.
        return bool(value) and value.encode(errors="ignore").decode() == value
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int)


def _infer_type(values: Iterable[Any], previous_type: ColumnType | None) -> ColumnType:
    types = {
        "mixed"
        if type(value) is int and abs(value) > _MAX_EXACT_INTEGER
        else _TYPE_BY_CLASS.get(type(value), "mixed")
        for value in values
    }
    if previous_type:
        types.add(previous_type)
    if types == {"int", "float"}:
        return "float"
    return types.pop() if len(types) == 1 else "mixed"


def _validate_column_count(columns: dict[str, Any]) -> None:
    if len(columns) > MAX_FLAT_COLUMN_COUNT:
        raise InvalidArgument(
            f"--flat: the study has over {MAX_FLAT_COLUMN_COUNT:,} parameter and metadata keys, "
            f"such as {next(reversed(columns))!r:.80}; export it without --flat"
        )
