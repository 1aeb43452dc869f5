"""Decode the rows of qomax's own exports."""

import math
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from qomax import Record
from qomax_server.files.cell_parsing import parse_exact_number, parse_json
from qomax_server.files.csv_escaping import unescape_formula
from qomax_server.files.layout import Layout
from qomax_server.files.states import STATE_BY_WORD
from qomax_server.study.limits import MAX_COST

TRIAL_ID_PATTERN = re.compile(r"\d+-[0-9a-f]{12}")
"""Other ids, such as 1, 2, 3, would collide between files."""

_EXPORT_COLUMNS = *Record._fields, "direction"
_RELEASED_COLUMNS = _EXPORT_COLUMNS[: _EXPORT_COLUMNS.index("params")]
"""Those of release 0.1.0."""
_BOOLEAN_BY_TEXT = frozendict(true=True, false=False)
_parse_time = datetime.fromisoformat


class ExportDecoder:
    """Decodes the rows of an export that have one layout."""

    def __init__(self, layout: Layout, decimal_separator: str) -> None:
        self._is_text = layout.is_text
        self._has_json_text = layout.has_json_text
        self._decimal_separator = decimal_separator
        self.flat_columns = {
            index: name
            for index, name in enumerate(layout.extra_names)
            if name.lower().startswith(("params.", "metadata."))
        }
        """The names of the columns that `--flat` adds, by index."""
        standard_columns = layout.columns[: len(layout.columns) - len(self.flat_columns)]
        self._has_params = standard_columns == _EXPORT_COLUMNS
        self._is_unchanged = (
            standard_columns in (_EXPORT_COLUMNS, _RELEASED_COLUMNS)
            and (layout.arm, layout.state, layout.reward, layout.task) == (1, 2, 3, None)
            and layout.seconds == _EXPORT_COLUMNS.index("seconds")
            and layout.cost == (_EXPORT_COLUMNS.index("cost") if self._has_params else None)
            and decimal_separator == "."
        )
        """Whether the columns and their roles are exactly those that an export has."""

    def decode_row(
        self, cells: list[Any], find_arm: Callable[[str], str | None], study_direction: str
    ) -> Record | None:
        """Return the record of a valid result that is exactly as an export has it, or else None.

        `ResultReader` and `RecordBuilder` return the same record, in several times the time.
        """
        if not self._is_unchanged:
            return None
        trial_id, arm, state, reward, seed, metadata, reason, worker, started, finished = cells[:10]
        params, cost, source_id, direction = (
            cells[11:15] if self._has_params else (None, None, None, study_direction)
        )
        try:
            if self._is_text:
                reward = float(reward) if reward else None
                seed = int(seed) if seed else None
                cost = float(cost) if cost else None
                if "'" in arm or "'" in worker or metadata or reason or params or source_id:
                    texts = arm, worker, metadata, reason, params or "", source_id or ""
                    arm, worker, metadata, reason, params, source_id = map(unescape_formula, texts)
            if self._has_json_text or not self._has_params:
                params = parse_json(params) if params else {}
            if self._has_json_text:
                metadata = parse_json(metadata) if metadata else {}
            started = _parse_time(started)
            finished = _parse_time(finished)
            if state == "completed":
                has_valid_result = type(reward) is float and math.isfinite(reward) and not reason
            else:
                has_valid_result = state == "failed" and reward is None
            if not (
                has_valid_result
                and direction == study_direction
                and TRIAL_ID_PATTERN.fullmatch(trial_id)
                and (arm := find_arm(arm))
                and (seed is None or (type(seed) is int and 0 <= seed < 2**31))
                and (cost is None or (type(cost) is float and 0 <= cost <= MAX_COST))
                and type(metadata) is dict
                and type(worker) is str
                and started.tzinfo
                and started <= finished
            ):
                return None
        except ValueError, TypeError, RecursionError:
            return None
        if self.flat_columns:
            params, metadata = self.merge_flat_cells(cells, params, metadata)
        fields = (
            trial_id, arm, state, reward, seed, metadata, reason or None, worker, started, finished,
            None, params, cost, source_id or None,
        )  # fmt: skip
        return tuple.__new__(Record, fields)  # `Record._make` would add a Python call.

    def is_discarded(self, cells: list[Any]) -> bool:
        """Return whether `cells` is an export's row without a result, such as a released trial."""
        return self._is_unchanged and STATE_BY_WORD.get(str(cells[2])) == "discarded"

    def merge_flat_cells(
        self, cells: list[Any], params: Any, metadata: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Return `params` and `metadata`, with the values of `flat_columns` that they lack."""
        values: dict[str, dict[str, Any]] = {"params": {}, "metadata": {}}
        for index, name in self.flat_columns.items():
            if (cell := cells[index]) not in ("", None):
                source, _, key = name.partition(".")
                values[source.lower()][key] = self._parse_flat_text(cell) if self._is_text else cell
        if isinstance(params, dict):
            params = values["params"] | params
        return params, values["metadata"] | metadata

    def _parse_flat_text(self, text: str) -> Any:
        if "'" in text:  # A string that resembles a number or a boolean has an apostrophe.
            return unescape_formula(text)
        number = parse_exact_number(text, self._decimal_separator)
        return _BOOLEAN_BY_TEXT.get(text.lower(), text) if number is None else number
