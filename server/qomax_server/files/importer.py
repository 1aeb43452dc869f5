"""Convert the rows of a result file to records for `Study.import_records`."""

import itertools
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import get_args

from qomax import ArmStatus, Record
from qomax_server.errors import InvalidArgument
from qomax_server.files.csv_escaping import unescape_formula
from qomax_server.files.layout import Layout
from qomax_server.files.options import ResultFileOptions
from qomax_server.files.param_columns import IntegerColumns, ParamColumns
from qomax_server.files.reader import ResultReader, ResultRow, normalize_name, parse_direction
from qomax_server.files.record_builder import RecordBuilder
from qomax_server.files.row_ids import FileRowIds, RunIds, collect_file_digests
from qomax_server.files.states import RowState
from qomax_server.files.table import TableRow


@dataclass
class SpaceCoverage:
    """How many rows of arms with a search space fit it, and so inform the sampler."""

    inside_count: int = 0
    outside_count: int = 0
    first_mismatch: str = ""


class RecordFile:
    """Iterates over a result file as records for one study. An invalid row raises an error.

    Args:
        path: The file.
        options: Its column names and text format.
        arms: The study's arms by name.
        direction: The study's direction.
        read_history: Returns the study's history. It is not called for an export.
        task: The task to import, if the file has several.
    """

    def __init__(
        self,
        path: Path,
        options: ResultFileOptions,
        *,
        arms: Mapping[str, ArmStatus],
        direction: str,
        read_history: Callable[[], Iterable[Record]],
        task: str | None = None,
    ) -> None:
        self._arms = arms
        self._direction = direction
        self._read_history = read_history
        self._task = task and normalize_name(task)
        self._find_arm = cache(lambda name: _find_arm(name, arms))
        self._get_param_columns = lru_cache(maxsize=16_384)(self._create_param_columns)
        self._reader = ResultReader(path, options, is_known_arm=self._find_arm)
        self._builder = RecordBuilder(self._reader, options, arms)
        self.count_by_state = _create_counts()
        """This and the following attributes describe the latest iteration."""
        self.space_coverage = SpaceCoverage()
        self.inferred_param_names: dict[str, None] = {}
        """The columns that were taken for parameters only because of their position."""
        if not self._builder.find_trial_id(next(self._select_rows(self._reader, _create_counts()))):
            _ = self._row_ids  # This reads the history, which must precede the import.

    def __iter__(self) -> Iterator[Record]:
        self.space_coverage = SpaceCoverage()
        self.count_by_state = counts = _create_counts()
        table_rows = self._reader.iterate_table_rows()
        if self._task is None:
            first_rows = yield from self._decode_export_rows(table_rows, counts)
            table_rows = itertools.chain(first_rows, table_rows)
        yield from self._build_records(table_rows, counts)

    def _decode_export_rows(
        self, table_rows: Iterable[TableRow], counts: dict[RowState, int]
    ) -> Generator[Record, None, list[TableRow]]:
        """Yield records while the rows are those of an unchanged export. Return the next row."""
        arms_with_space = {name for name, arm in self._arms.items() if arm.space}
        previous_columns = None
        for number, columns, cells in table_rows:
            if columns is not previous_columns and columns != previous_columns:
                layout = self._reader.get_layout(previous_columns := columns)
                decoder = self._builder.get_export_decoder(layout)
            if (record := decoder.decode_row(cells, self._find_arm, self._direction)) is None:
                if not decoder.is_discarded(cells):
                    return [(number, columns, cells)]
                counts["discarded"] += 1
                continue
            if arms_with_space and record.arm in arms_with_space:
                param_columns = self._get_param_columns(record.arm, layout)
                params = param_columns.extract_params(record.params, {}, record.metadata)
                record = record._replace(params=params)
                self._count_coverage(number, record, param_columns)
            counts["completed" if record.state == "completed" else "failed"] += 1
            yield record
        return []

    def _build_records(
        self, table_rows: Iterable[TableRow], counts: dict[RowState, int]
    ) -> Iterator[Record]:
        run_ids = RunIds()
        rows = self._select_rows(self._reader.parse_rows(table_rows), counts)
        for index, row in enumerate(rows, start=counts["completed"] + counts["failed"]):
            if row.state == "unfinished":
                continue
            layout = row.layout
            if (arm_name := self._find_arm(row.arm)) is None:
                raise InvalidArgument(
                    f"{self._reader.format_location(row.number)}: the study has no arm "
                    f"{row.arm!r:.80}; add it with `qomax update STUDY --add ARM`"
                )
            has_space = self._arms[arm_name].space
            param_columns = self._get_param_columns(arm_name, layout) if has_space else None
            record = self._builder.build_record(row, arm_name, param_columns)
            if not record.id:
                source_id = run_ids.create_id(row, arm_name)
                record = record._replace(id=self._row_ids.get_id(index), source_id=source_id)
            if param_columns:
                self._count_coverage(row.number, record, param_columns)
            elif layout.tool in ("mlflow-ui", "wandb-ui"):
                self.inferred_param_names = dict.fromkeys(layout.param_name_by_index.values())
            yield record

    def _select_rows(
        self, rows: Iterable[ResultRow], counts: dict[RowState, int]
    ) -> Iterator[ResultRow]:
        """Yield the `rows` of the selected task that are not discarded, and add to `counts`."""
        first_task = "" if counts["completed"] or counts["failed"] else None
        for row in rows:
            if self._task is not None and row.task != self._task:
                continue
            counts[row.state] += 1
            if row.state == "discarded":
                continue
            if row.state != "unfinished" and row.task != first_task:
                if first_task is not None:
                    raise InvalidArgument(
                        f"{self._reader.format_location(row.number)}: the rewards of the tasks "
                        f"{first_task!r} and {row.task!r} are not comparable; select one with "
                        "--task. To learn from the others, import each into its own study, and "
                        "give those to `qomax create STUDY --prior OTHER`"
                    )
                first_task = row.task
            index = row.layout.direction
            if index is not None and row.cells[index] != self._direction:
                self._validate_direction(row)
            yield row
        if first_task is None:
            task_suffix = "" if self._task is None else f" of the task {self._task!r}"
            raise InvalidArgument(f"the file has no results{task_suffix}")

    def _validate_direction(self, row: ResultRow) -> None:
        if (direction := parse_direction(row)) not in (None, self._direction):
            raise InvalidArgument(
                f"{self._reader.format_location(row.number)}: the result has the direction "
                f"{direction}, but the study has {self._direction}; import it into a study that "
                f"was created with --direction {direction}"
            )

    @cached_property
    def _row_ids(self) -> FileRowIds:
        row_ids = FileRowIds(collect_file_digests(self._read_history()))
        integer_columns = IntegerColumns(self._reader.decimal_format.separator)
        for row in self._select_rows(self._reader, _create_counts()):
            row_ids.add_row(row, self._find_arm(row.arm) or row.arm)
            if row.layout.tool == "optuna":
                integer_columns.add_row(row)
        self._builder.integer_columns = integer_columns.get_names()
        return row_ids

    def _create_param_columns(self, arm_name: str, layout: Layout) -> ParamColumns:
        separator = self._reader.decimal_format.separator
        return ParamColumns(self._arms[arm_name], layout.extra_names, separator)

    def _count_coverage(self, row_number: int, record: Record, param_columns: ParamColumns) -> None:
        coverage = self.space_coverage
        if not (mismatch := param_columns.describe_mismatch(record.params)):
            coverage.inside_count += 1
            return
        coverage.outside_count += 1
        if not coverage.first_mismatch:
            location = self._reader.format_location(row_number)
            coverage.first_mismatch = f"{location}: arm {record.arm!r}, {mismatch}"


def _create_counts() -> dict[RowState, int]:
    return dict.fromkeys(get_args(RowState.__value__), 0)


def _find_arm(name: str, arm_names: Collection[str]) -> str | None:
    """Return the exact match for `name`, or else the only equivalent name, or None."""
    if name in arm_names:
        return name
    # A CSV export that was converted to another format is still escaped.
    key = normalize_name(unescape_formula(name)).casefold()
    # pandas writes 3 as 3.0 in a column that has an empty cell.
    for candidate in (key, key.removesuffix(".0")):
        if matches := [arm for arm in arm_names if normalize_name(arm).casefold() == candidate]:
            return matches[0] if len(matches) == 1 else None
    return None
