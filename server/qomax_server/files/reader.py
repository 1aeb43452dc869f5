"""Read trial results from a file in any supported format."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from unicodedata import normalize

from msgspec import Struct

from qomax_server.errors import InvalidArgument
from qomax_server.files.cell_parsing import (
    is_empty_cell,
    parse_duration,
    parse_literal,
    parse_timestamp,
)
from qomax_server.files.csv_escaping import unescape_formula
from qomax_server.files.formats import open_table
from qomax_server.files.json_table import LAYOUT_ADVICE
from qomax_server.files.layout import Layout
from qomax_server.files.number_parsing import DecimalFormat, detect_decimal_format
from qomax_server.files.options import ResultFileOptions
from qomax_server.files.reshaping import add_nested_columns, melt_wide_rows
from qomax_server.files.states import STATE_BY_WORD, RowState
from qomax_server.files.table import Columns, TableRow, casefold_name
from qomax_server.study.limits import MAX_COST

_SUMMARY_PATTERN = re.compile(
    r"\s*((grand |sub)?totals?|sum|overall|average|avg|mean|median|min(imum)?|max(imum)?"
    r"|count|std|stdev|std\.? dev|sd|(?-i:All))[.:]?\s*",
    re.IGNORECASE,
)
_SPLIT_SCORE_PATTERN = re.compile(r"split(\d+)_test_", re.IGNORECASE)
_TRACKING_TOOLS = "mlflow", "mlflow-ui", "wandb", "wandb-ui"


class ResultRow(Struct, gc=False):
    """One trial of a result file."""

    number: int
    task: str
    arm: str
    """It can be empty in a row that is not a result."""
    state: RowState
    value: float
    """The number in the reward column, or NaN. It is a reward only if the trial completed."""
    state_word: str
    """The state in the file's own terms, such as `pruned`, or "" if the file has none."""
    layout: Layout
    cells: list[Any]

    def get_cell(self, index: int | None) -> Any:
        """Return the cell at `index`, or None if that is None."""
        return None if index is None else self.cells[index]

    def collect_extra_fields(self) -> dict[str, Any]:
        """Return the non-empty cells other than the arm, the reward and the task, by column."""
        named_cells = zip(self.layout.extra_names, self.cells, strict=True)
        if self.layout.is_text:
            return {name: unescape_formula(cell) for name, cell in named_cells if name and cell}
        return {name: cell for name, cell in named_cells if name and cell is not None}


def normalize_name(name: str) -> str:
    """Apply Unicode NFKC normalization, and strip surrounding whitespace."""
    return normalize("NFKC", name).strip()


class ResultReader:
    """Iterates over the rows of a result file, and validates each as it is read.

    Args:
        path: The file. Each iteration reads it again.
        options: Its column names and text format.
        max_characters: The limit on its decompressed size.
        is_known_arm: Whether a name such as `mean` is an arm, and so labels no summary row.
    """

    def __init__(
        self,
        path: Path,
        options: ResultFileOptions,
        *,
        max_characters: float = math.inf,
        is_known_arm: Callable[[str], object] = lambda name: False,
    ) -> None:
        columns = options.required_columns
        if len(set(map(casefold_name, columns))) < len(columns):
            raise InvalidArgument(f"{columns} must be different columns")
        if options.arm and options.wide_columns:
            raise InvalidArgument("--wide takes the arms from the header, so omit --into-arm")
        if options.decimal not in (None, ".", ","):
            raise InvalidArgument(f"decimal: {options.decimal!r} is neither '.' nor ','")
        self._options = options
        self._is_known_arm = is_known_arm
        self._table = open_table(path, options, max_characters)
        self.get_layout = lru_cache(maxsize=256)(
            partial(Layout, options=options, table=self._table)
        )
        self.decimal_format = self._find_decimal_format()
        self._parse_duration = partial(
            parse_duration, decimal_separator=self.decimal_format.separator
        )

    def __iter__(self) -> Iterator[ResultRow]:
        return self.parse_rows(self.iterate_table_rows())

    def parse_rows(self, table_rows: Iterable[TableRow]) -> Iterator[ResultRow]:
        """Validate and yield `table_rows`, which must extend to the end of the file."""
        previous_columns: Columns | None = None
        first_number_by_label: dict[str, int] = {}
        summary_row = None
        for number, columns, cells in table_rows:
            try:
                if columns != previous_columns:
                    layout = self.get_layout(previous_columns := columns)
                row = self._parse_row(number, layout, cells)
            except InvalidArgument as error:
                has_no_scalar = all(isinstance(cell, dict | list) for cell in cells)
                advice = f"{LAYOUT_ADVICE}. If it is, " if has_no_scalar else ""
                raise InvalidArgument(f"{self.format_location(number)}: {advice}{error}") from None
            label = not row.state_word and self._find_summary_label(row)
            if label and first_number_by_label.setdefault(label.casefold(), number) == number:
                summary_row = summary_row or (number, label)
            else:
                summary_row = None
            yield row
        if summary_row:
            raise InvalidArgument(
                f"{self.format_location(summary_row[0])}: {summary_row[1]!r} looks like a summary "
                "of the rows above; delete that row, or move it up if it is a trial"
            )

    def format_location(self, row_number: int) -> str:
        """Return a prefix for error messages, such as `line 7`."""
        return f"{self._table.row_noun} {row_number}"

    def parse_seconds(self, row: ResultRow) -> float | None:
        """Return the duration of the trial, or None if the row has none."""
        layout = row.layout
        parse = self._parse_duration
        if layout.seconds is not None and (seconds := parse(row.cells[layout.seconds])) is not None:
            return seconds
        if layout.tool == "wandb":
            summary = parse_object(row.get_cell(layout.find_optional_column("summary")))
            return parse(summary and summary.get("_runtime"))
        if layout.tool == "sklearn":
            splits = {m[1] for name in layout.columns if (m := _SPLIT_SCORE_PATTERN.match(name))}
            indices = map(layout.find_optional_column, ("mean_fit_time", "mean_score_time"))
            return sum(parse(row.get_cell(index)) or 0 for index in indices) * (len(splits) or 1)
        start_time = parse_utc_time(row.get_cell(layout.started))
        end_time = parse_utc_time(row.get_cell(layout.finished))
        if start_time and end_time:
            return parse((end_time - start_time).total_seconds())
        # A spreadsheet reformats Optuna's times, but keeps a duration such as `0 days 00:02:00`.
        cell = row.get_cell(layout.find_optional_column("duration"))
        return parse(cell) if layout.tool == "optuna" and ":" in str(cell) else None

    def parse_cost(self, row: ResultRow) -> float | None:
        """Return the reported cost of the trial, or None if the row has none."""
        if (index := row.layout.cost) is None or (cell := row.cells[index]) in ("", None):
            return None
        try:
            cost = self.decimal_format.parse_cell(cell)
        except InvalidArgument:
            cost = -1
        if 0 <= cost <= MAX_COST:
            return cost
        if math.isnan(cost) and "inf" not in str(cell).lower():
            return None
        raise InvalidArgument(
            f"{self.format_location(row.number)}: the cost {cell!r:.60} is not a number from 0 to "
            f"{MAX_COST:g} with the decimal separator {self.decimal_format.separator!r}; "
            f"if the column {row.layout.columns[index]!r} is not a cost, give --cost-column ''"
        )

    def iterate_table_rows(self) -> Iterator[TableRow]:
        """Yield the rows unparsed, with nested and wide columns resolved."""
        options = self._options
        rows = iter(self._table)
        if paths := [column for column in options.required_columns if "." in column]:
            rows = add_nested_columns(rows, paths)
        if options.wide_columns:
            new_columns = options.arm_column, options.reward_column
            rows = melt_wide_rows(rows, options.wide_columns, new_columns)
        return rows

    def _find_decimal_format(self) -> DecimalFormat:
        if self._options.decimal:
            return DecimalFormat(self._options.decimal, "--decimal specifies")
        if self._table.delimiter is None:
            return DecimalFormat()
        # The rewards decide, unless they are all integers.
        cells = itertools.chain(
            self._iterate_cells_with_separator("reward"),
            self._iterate_cells_with_separator("cost", "seconds"),
        )
        return detect_decimal_format(
            cells, delimiter=self._table.delimiter, row_noun=self._table.row_noun
        )

    def _iterate_cells_with_separator(self, *roles: str) -> Iterator[tuple[int, str]]:
        for number, columns, cells in self.iterate_table_rows():
            layout = self.get_layout(columns)
            if not (indices := [i for role in roles if (i := getattr(layout, role)) is not None]):
                return
            for index in indices:
                if "." in (cell := cells[index]) or "," in cell:
                    yield number, cell

    def _parse_row(self, number: int, layout: Layout, cells: list[Any]) -> ResultRow:
        state_word = ""
        state: RowState | None = None
        if layout.state is not None:
            state_word = cells[layout.state]
            if type(state_word) is not str or not (state := STATE_BY_WORD.get(state_word)):
                state_word, state = _parse_state(state_word, layout.columns[layout.state])
            if state == "discarded" and casefold_name(layout.columns[layout.state]) != "state":
                state = "unfinished"  # `FileRowIds` must cover the row, as in release 0.1.0.
        cell = None if layout.reward is None else cells[layout.reward]
        try:
            value = self.decimal_format.parse_cell(cell)
        except InvalidArgument:
            # A solver's table has words such as TIMEOUT instead of a number.
            if STATE_BY_WORD.get(word := casefold_name(str(cell))) != "failed":
                raise
            value = math.nan
            state_word = word
        if state is None or state == "completed":
            if layout.reward is None or layout.arm is None:
                self._validate_keys(layout)
            state = "failed" if math.isnan(value) else "completed"
        for index in layout.constraints:
            if state == "completed" and self._is_violated(cells[index], layout.columns[index]):
                state = "failed"
                state_word = "infeasible"
        arm: Any = self._options.arm if layout.arm is None else cells[layout.arm]
        if type(arm) is str and arm.strip():
            arm = unescape_formula(arm) if layout.is_text and "'" in arm else arm
        elif not (arm := self._convert_arm(arm, layout, state)) and state != "discarded":
            state = "unfinished"
        row = ResultRow(number, "", arm, state, value, state_word, layout, cells)
        if layout.task is not None or self._options.task_column:
            row.task = self._parse_task(row)
        return row

    def _is_violated(self, cell: Any, column: str) -> bool:
        """A constraint's cell is one value, or the sequence that a `constraints_func` returned."""
        parsed = parse_literal(cell) if isinstance(cell, str) else cell
        values = parsed if isinstance(parsed, list) else [parsed]
        try:
            return any(
                value
                if isinstance(value, bool)
                # `parse_cell` returns NaN for an infinity.
                else self.decimal_format.parse_cell(value) > 0 or str(value).lower() == "inf"
                for value in values
            )
        except InvalidArgument:
            raise InvalidArgument(
                f"the constraint {cell!r:.60} in the column {column!r} is not a number"
            ) from None

    def _validate_keys(self, layout: Layout) -> None:
        options = self._options
        if layout.reward is None or not options.arm:
            key = options.reward_column if layout.reward is None else options.arm_column
            raise InvalidArgument(
                f"the object has no key {key!r}, only {list(layout.columns[:50])!s:.400}; name the "
                "keys with --arm-column and --reward-column, and a nested key like config.model"
            )

    def _convert_arm(self, cell: Any, layout: Layout, state: RowState) -> str:
        """Return the name for an empty or non-text cell, or "" if the row ran no arm."""
        if isinstance(cell, int | float) and not is_empty_cell(cell):
            return str(cell)
        if isinstance(cell, dict | list):
            raise InvalidArgument(f"the arm {cell!r:.60} is not a string")
        column = self._options.arm_column
        if layout.tool in _TRACKING_TOOLS or (state != "completed" and layout.state is not None):
            return ""  # A parent run, or a trial that ended before it selected an arm.
        if casefold_name(column).startswith(("param_", "params_")):
            return "None"  # pandas writes this choice as an empty cell.
        raise InvalidArgument(
            f"the column {column!r} is empty or missing; it requires a value in every row, "
            "so delete the row if it is not a trial"
        )

    def _parse_task(self, row: ResultRow) -> str:
        cell = row.get_cell(row.layout.task)
        task = "" if cell is None else normalize_name(str(cell))
        is_required = row.layout.is_text or self._options.task_column
        if not task and is_required and row.state in ("completed", "failed"):
            column = self._options.task_column or "task"
            raise InvalidArgument(
                f"the column {column!r} is empty; it requires a value in every row"
            )
        return task

    def _find_summary_label(self, row: ResultRow) -> str | None:
        labels = [row.task, row.arm]
        if self._options.arm or self._options.wide_columns:
            labels[1] = str(row.cells[0])
        for label in labels:
            if label and _SUMMARY_PATTERN.fullmatch(label) and not self._is_known_arm(label):
                return label
        return None


def parse_direction(row: ResultRow) -> str | None:
    """Return `maximize` or `minimize` if the row has that in its column `direction`."""
    cell = row.get_cell(row.layout.direction)
    direction = casefold_name(cell) if isinstance(cell, str) else None
    return direction if direction in ("maximize", "minimize") else None


def parse_object(cell: Any) -> dict[str, Any] | None:
    """Return the JSON object or the Python dict in `cell`, or None."""
    value = parse_literal(cell) if isinstance(cell, str) else cell
    return value if isinstance(value, dict) else None


def parse_utc_time(cell: Any) -> datetime | None:
    """Return the time in `cell` in UTC, or None. A time without a zone is local."""
    timestamp = parse_timestamp(cell) if cell else None
    return timestamp and timestamp.astimezone(UTC)


def _parse_state(cell: Any, column: str) -> tuple[str, RowState | None]:
    # Optuna's enumeration is formatted as TrialState.COMPLETE.
    word = "" if is_empty_cell(cell) else casefold_name(str(cell)).removeprefix("trialstate.")
    if word and word not in STATE_BY_WORD:
        raise InvalidArgument(
            f"the state {cell!r:.60} is unknown; replace it with completed, failed or running. "
            f"To ignore the column {column!r}, give --state-column ''"
        )
    return word, STATE_BY_WORD.get(word)
