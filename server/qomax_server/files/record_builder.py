"""Build a record from the cells of a result row, with any column names and formats."""

import math
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any

import qomax
from qomax import ArmStatus, Record
from qomax._converters import encode_metadata
from qomax_server.errors import InvalidArgument
from qomax_server.files.cell_parsing import (
    infer_value,
    is_empty_cell,
    parse_duration,
    parse_exact_number,
    parse_json,
)
from qomax_server.files.export_rows import TRIAL_ID_PATTERN, ExportDecoder
from qomax_server.files.layout import PARAM_PREFIXES, Layout
from qomax_server.files.options import ResultFileOptions
from qomax_server.files.param_columns import ParamColumns
from qomax_server.files.reader import (
    ResultReader,
    ResultRow,
    parse_direction,
    parse_object,
    parse_utc_time,
)
from qomax_server.files.states import STATE_BY_WORD


class RecordBuilder:
    """Builds records. A cell that is not valid for a record field becomes metadata."""

    def __init__(
        self, reader: ResultReader, options: ResultFileOptions, arms: Mapping[str, ArmStatus]
    ) -> None:
        self._reader = reader
        self._options = options
        self._arms = arms
        self._decimal_separator = reader.decimal_format.separator
        self.get_export_decoder = lru_cache(maxsize=256)(
            partial(ExportDecoder, decimal_separator=self._decimal_separator)
        )
        self._import_time = datetime.now(UTC)
        self._arm_param_names = {
            options.arm_column[len(prefix) :]
            for prefix in PARAM_PREFIXES
            if options.arm_column.lower().startswith(prefix) and not options.arm
        }
        self._find_field_columns = lru_cache(maxsize=256)(_find_field_columns)
        self.integer_columns: Collection[str] = ()
        """The parameter columns whose floats are converted to integers."""

    def find_trial_id(self, row: ResultRow) -> str | None:
        """Return the row's trial id if it is from an export, or None."""
        cell = row.get_cell(row.layout.find_optional_column("id"))
        return cell if isinstance(cell, str) and TRIAL_ID_PATTERN.fullmatch(cell) else None

    def build_record(
        self, row: ResultRow, arm_name: str, param_columns: ParamColumns | None
    ) -> Record:
        """Return the record of a completed or failed row. Only an export's has an `id`."""
        layout = row.layout
        fields = row.collect_extra_fields()
        column_by_field = self._find_field_columns(layout)

        def pop_field(name: str, parse: Callable[[Any], Any]) -> Any:
            """Remove and return the parsed cell. If it is missing or invalid, only return None."""
            if (column := column_by_field.get(name, "")) not in fields:
                return None
            if (value := parse(fields[column])) is not None:
                del fields[column]
            return value

        trial_id = pop_field("id", lambda _: self.find_trial_id(row))
        has_failed = row.state == "failed"
        reason = pop_field("reason", _parse_string) if has_failed else None
        if has_failed and row.state_word not in ("", "failed"):
            reason = reason or (
                row.state_word if STATE_BY_WORD[row.state_word] == "failed" else None
            )
        # A CSV export that was converted to JSON Lines still has JSON text.
        has_json_text = layout.has_json_text or not isinstance(fields.get("metadata"), dict)
        metadata = pop_field("metadata", parse_object) or {}
        source_id = None
        params: Any = None
        if trial_id:
            source_id = pop_field("source_id", _parse_string)
            params = pop_field("params", _parse_json_text if has_json_text else lambda v: v)
            decoder = self.get_export_decoder(layout)
            params = {} if params is None else params
            params, metadata = decoder.merge_flat_cells(row.cells, params, metadata)
            for column in decoder.flat_columns.values():
                fields.pop(column, None)
        seed = pop_field("seed", self._parse_seed)
        worker = pop_field("worker", _parse_string) or ""
        cost = self._reader.parse_cost(row)
        start_time, end_time = self._find_times(row)
        pop_field("state", lambda _: row.state_word == row.state or None)
        pop_field("cost", lambda _: cost)
        pop_field("direction", lambda _: parse_direction(row))
        pop_field("started", parse_utc_time)
        pop_field("finished", parse_utc_time)
        pop_field("seconds", lambda cell: parse_duration(cell, self._decimal_separator))
        if not trial_id:
            # Without a search space, the cell also stays in the metadata, like any other column.
            params = pop_field("params", parse_object) if param_columns else None
            params = self._collect_params(row, arm_name, params, fields, bool(param_columns))
        if param_columns:
            params = param_columns.extract_params(params, fields, metadata)
        if has_failed and math.isfinite(row.value):
            fields[self._options.reward_column] = row.value
        metadata = fields | metadata
        self._validate_metadata(row, metadata)
        return Record(
            id=trial_id or "",
            arm=arm_name,
            state="failed" if has_failed else "completed",
            reward=None if has_failed else row.value,
            seed=seed,
            metadata=metadata,
            reason=reason,
            worker=worker,
            started=start_time,
            finished=end_time,
            seconds=None,
            params=params,
            cost=cost,
            source_id=source_id,
        )

    def _validate_metadata(self, row: ResultRow, metadata: dict[str, Any]) -> None:
        try:
            encode_metadata(metadata)
        except qomax.InvalidArgument as error:
            key = max(metadata, key=lambda key: len(repr(metadata[key])))
            raise InvalidArgument(
                f"{self._reader.format_location(row.number)}: {error}; "
                f"remove or shorten its largest value, {key!r:.80}"
            ) from None

    def _parse_seed(self, cell: object) -> int | None:
        # pandas converts an integer column with an empty cell to floats.
        seed = parse_exact_number(str(cell).strip(), self._decimal_separator)
        return int(seed) if seed is not None and seed.is_integer() and 0 <= seed < 2**31 else None

    def _find_times(self, row: ResultRow) -> tuple[datetime, datetime]:
        duration = timedelta(seconds=self._reader.parse_seconds(row) or 0)
        start_time = parse_utc_time(row.get_cell(row.layout.started))
        end_time = parse_utc_time(row.get_cell(row.layout.finished))
        start_time = start_time or (end_time or self._import_time) - duration
        # `seconds` is rounded in an export, and more precise than the times of a spreadsheet.
        if end_time and abs(end_time - start_time - duration) < timedelta(microseconds=10):
            return start_time, end_time
        return start_time, start_time + duration

    def _collect_params(
        self,
        row: ResultRow,
        arm_name: str,
        cell_params: dict[str, Any] | None,
        fields: dict[str, Any],
        has_space: bool,
    ) -> dict[str, Any]:
        """Return the parameters of a row that is not from an export.

        For an arm with a search space, `ParamColumns` reads the columns instead, with their types.
        """
        layout = row.layout
        params = {}
        if not has_space:
            for index, name in layout.param_name_by_index.items():
                if not is_empty_cell(cell := row.cells[index]):
                    column = layout.extra_names[index]
                    params[name] = self._convert_param(column, fields.get(column, cell))
        object_index = layout.find_optional_column("params", "config")
        params |= cell_params or parse_object(row.get_cell(object_index)) or {}
        params = {
            name: value for name, value in params.items() if name not in self._arm_param_names
        }
        constants = self._arms[arm_name].params if arm_name in self._arms else None
        return constants | params if params and isinstance(constants, dict) else params

    def _convert_param(self, column: str, cell: Any) -> Any:
        value = infer_value(cell, self._decimal_separator) if isinstance(cell, str) else cell
        return int(value) if column in self.integer_columns else value


def _find_field_columns(layout: Layout) -> dict[str, str]:
    """Return the columns that are named after the record field that they set, by that name."""
    indices = {name: layout.find_optional_column(name) for name in (*Record._fields, "direction")}
    for name in ("state", "cost", "seconds"):  # An option can select another column for these.
        if indices[name] != getattr(layout, name):
            del indices[name]
    return {name: layout.extra_names[i] for name, i in indices.items() if i is not None}


def _parse_string(cell: object) -> str | None:
    return cell if isinstance(cell, str) else None


def _parse_json_text(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    try:
        return parse_json(cell)
    except ValueError, RecursionError:
        return parse_object(cell)  # pandas writes a dict as its `repr`.
