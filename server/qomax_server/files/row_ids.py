"""Identify the rows of a file that is not an export, so that no import adds a row twice."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable

from qomax import Record
from qomax_server.files.cell_parsing import parse_timestamp
from qomax_server.files.reader import ResultRow, parse_object
from qomax_server.study.limits import MAX_TRIALS_PER_STUDY
from qomax_server.study.trial import parse_trial_number

_DIGEST_BYTES = 12
_MLFLOW_RUN_ID_PATTERN = re.compile(r"[0-9a-f]{32}")
_REWARD_BIT_COUNT = 20
_QOMAX_ID_COLUMNS = "user_attrs_qomax.source_id", "user_attrs_qomax.id"
"""`to_optuna_study` sets these."""


def collect_file_digests(history: Iterable[Record]) -> set[str]:
    """Return the digests of the files that a study has imported, given its history."""
    digests = set()
    for record in history:
        if parse_trial_number(record.id) < MAX_TRIALS_PER_STUDY:
            break  # The imported trials come first.
        if record.source_id and record.source_id.startswith("file:"):
            digests.add(record.source_id.split(":")[1])
    return digests


class FileRowIds:
    """Assigns the id `file:DIGEST:INDEX` to each row.

    DIGEST is that of the shortest prefix of the file that contains the row and is in
    `imported_digests`, or else that of the whole file. Appending rows therefore changes no id.

    Databases have stored these ids since release 0.1.0. A change to the digest, or to a value that
    it covers, would import their files a second time.
    """

    def __init__(self, imported_digests: Collection[str]) -> None:
        self._imported_digests = imported_digests
        self._hash = hashlib.blake2b(digest_size=_DIGEST_BYTES)
        self._digest_by_row: list[str] = []
        self._row_count = 0

    def add_row(self, row: ResultRow, arm_name: str) -> None:
        """Add the next row. All rows must be added before the first call of `get_id`."""
        layout = row.layout
        task = row.task
        extra_cells: Iterable[object] = row.collect_extra_fields().values()
        if layout.task is not None and not layout.is_text:
            # In JSON, release 0.1.0 matched the task's key exactly, and read null as `None`.
            if not layout.has_exact_task_name:
                task = ""
                extra_cells = [
                    cell
                    for index, cell in enumerate(row.cells)
                    if cell is not None and index not in (layout.arm, layout.reward)
                ]
            elif row.cells[layout.task] is None:
                task = "None"
        values = task, arm_name, row.value, *extra_cells
        # Replacing commas makes the digest independent of the decimal separator.
        self._hash.update(repr(values).replace(",", ".").encode())
        self._row_count += 1
        if self._imported_digests and (digest := self._hash.hexdigest()) in self._imported_digests:
            self._digest_by_row += [digest] * (self._row_count - len(self._digest_by_row))

    def get_id(self, index: int) -> str:
        """Return the id of the row that was added at `index`."""
        is_imported = index < len(self._digest_by_row)
        return (
            f"file:{self._digest_by_row[index] if is_imported else self._hash.hexdigest()}:{index}"
        )


class RunIds:
    """Identifies runs of Optuna, MLflow and W&B, whose later exports reorder and change rows."""

    def __init__(self) -> None:
        self._count_by_digest: Counter[str] = Counter()
        self._qomax_ids: set[str] = set()

    def create_id(self, row: ResultRow, arm_name: str) -> str | None:
        """Return an id for the next row, or None if its cells identify no run."""
        layout = row.layout
        if layout.tool is None or layout.run is None:
            return None
        cells = (row.get_cell(layout.find_optional_column(name)) for name in _QOMAX_ID_COLUMNS)
        qomax_id = next((cell for cell in cells if cell and isinstance(cell, str)), None)
        # A later trial with the same id has only copied the attributes of the first.
        if qomax_id and qomax_id not in self._qomax_ids:
            self._qomax_ids.add(qomax_id)
            return qomax_id
        run = str(row.cells[layout.run])
        key: tuple[object, ...] = run, arm_name
        if not _MLFLOW_RUN_ID_PATTERN.fullmatch(run):
            time_cell = row.get_cell(layout.started)
            if layout.tool == "wandb":
                summary = parse_object(row.get_cell(layout.find_optional_column("summary")))
                time_cell = summary and summary.get("_timestamp")
            if (timestamp := parse_timestamp(time_cell)) is None:
                return None
            # The reward distinguishes Optuna studies that started in the same second.
            reward = _round_reward(row.value) if row.state == "completed" else None
            key += f"{timestamp:%F %T}", reward
        digest = hashlib.blake2b(repr(key).encode(), digest_size=_DIGEST_BYTES).hexdigest()
        self._count_by_digest[digest] += 1
        return f"run:{digest}:{self._count_by_digest[digest]}"


def _round_reward(reward: float) -> tuple[int, int]:
    """Keep about 6 digits, because spreadsheets and pandas' `to_json` drop the later ones.

    Rounding in binary keeps a short decimal such as 0.9123125 away from a tie.
    """
    exponent = math.frexp(reward * (1 + 2**-_REWARD_BIT_COUNT))[1]
    return round(math.ldexp(reward, _REWARD_BIT_COUNT - exponent)), exponent
