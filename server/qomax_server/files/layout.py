"""Determine the role of each column, from its name and from the tool that wrote the file."""

import itertools
from typing import Literal

from qomax_server.errors import InvalidArgument
from qomax_server.files.options import ResultFileOptions
from qomax_server.files.table import Columns, Table, casefold_name

type Tool = Literal["optuna", "sklearn", "mlflow", "mlflow-ui", "wandb", "wandb-ui"]

_TOOL_SIGNATURES: tuple[tuple[Tool, set[str]], ...] = (
    ("optuna", {"number", "datetime_start"}),
    ("optuna", {"number", "value", "state"}),
    ("sklearn", {"mean_fit_time", "mean_score_time"}),
    ("mlflow", {"run_id", "status"}),
    ("mlflow-ui", {"run id", "start time"}),
    ("wandb", {"name", "summary", "config"}),
    ("wandb-ui", {"name", "created", "runtime"}),
)
_UI_COLUMNS = frozenset(
    {"start time", "duration", "run id", "name", "source type", "source name", "user", "status"}
    | {"agent", "state", "notes", "tags", "created", "runtime", "sweep", "id", "group"}
    | {"job type", "end time", "updated", "hostname", "description", "commit", "github"}
    | {"gpu count", "gpu type", ""}
)
"""The columns that MLflow's and W&B's web interfaces write before the parameters."""
PARAM_PREFIXES = "params_", "param_", "params.", "config.", "config/"


class Layout:
    """The column indices of the rows that have `columns`. An absent column has the index None."""

    def __init__(self, columns: Columns, options: ResultFileOptions, table: Table) -> None:
        self.columns = columns
        self.is_text = table.delimiter is not None
        self.has_json_text = table.has_json_text
        self._keys = list(map(casefold_name, columns))
        self._reserved_indices: list[int | None] = []
        key_set = set(self._keys)
        self.tool = next((tool for tool, keys in _TOOL_SIGNATURES if keys <= key_set), None)
        self.arm = None if options.arm else self._find_column(options.arm_column)
        self.reward = self._find_column(options.reward_column)
        self._reserved_indices += self.arm, self.reward
        self.task = self._find_column(options.task_column, "task")
        self._reserved_indices.append(self.task)
        self.has_exact_task_name = (options.task_column or "task") in columns
        self.state = self._find_column(options.state_column, "state", "status", "runstatus")
        self.cost = self._find_column(options.cost_column, "cost", "user_attrs_qomax.cost")
        self.direction = self.find_optional_column("direction")
        self.run = self.find_optional_column("run_id", "run id", "number", "name")
        self.constraints = [
            index
            for index, key in enumerate(self._keys)
            if key.partition(":")[0] == "system_attrs_constraints"
        ]
        """Optuna's constraint values. A trial is infeasible if one is above 0."""
        self._find_time_columns(options)
        self.extra_names = self._build_extra_names()
        """A unique name for each column, or "" for the arm, reward and task columns."""
        self.param_name_by_index = self._find_param_columns()

    def find_optional_column(self, *names: str) -> int | None:
        """Return the index of the first of `names` that is not the arm, reward or task column."""
        for name in names:
            if name in self._keys:
                index = self.columns.index(name) if name in self.columns else self._keys.index(name)
                if index not in self._reserved_indices:
                    return index
        return None

    def _find_column(self, name: str | None, *default_names: str) -> int | None:
        index = self.find_optional_column(*default_names) if name is None else None
        key = casefold_name(name or "") if index is None else self._keys[index]
        if not key or key not in self._keys:
            return None
        # JSON keys that differ in letter case are deliberate.
        if not self.is_text and (name or key) in self.columns:
            return self.columns.index(name or key)
        if self._keys.count(key) > 1:
            raise InvalidArgument(f"{name or key!r} names more than one column in the header")
        return self._keys.index(key)

    def _find_time_columns(self, options: ResultFileOptions) -> None:
        self.started = self.find_optional_column(
            "started", "datetime_start", "start_time", "start time", "created"
        )
        self.finished = self.find_optional_column(
            "finished", "datetime_complete", "end_time", "end time"
        )
        seconds_names = ["seconds", "_runtime"]
        if self.tool == "wandb-ui":
            seconds_names.append("runtime")
        if self.tool != "optuna":  # In JSON and Excel, pandas writes it in ms or in days.
            seconds_names.append("duration")
        self.seconds = self._find_column(options.seconds_column, *seconds_names)

    def _build_extra_names(self) -> list[str]:
        names: dict[str, None] = {}
        for column_number, name in enumerate(self.columns, start=1):
            names[name if name and name not in names else f"column {column_number}"] = None
        return ["" if index in self._reserved_indices else name for index, name in enumerate(names)]

    def _find_param_columns(self) -> dict[int, str]:
        if self.tool in ("mlflow-ui", "wandb-ui"):
            return {index: self.columns[index] for index in self._find_ui_param_indices()}
        return {
            index: name[len(prefix) :]
            for index, name in enumerate(self.extra_names)
            for prefix in PARAM_PREFIXES
            if name.lower().startswith(prefix) and name != prefix
        }

    def _find_ui_param_indices(self) -> list[int]:
        """Parameters and then metrics are each sorted by name, and nothing else marks them."""
        keys = self._keys
        start = len(list(itertools.takewhile(_UI_COLUMNS.__contains__, keys)))
        indices = []
        for index in range(start, len(keys)):
            is_out_of_order = (
                index > start
                and keys[index] < keys[index - 1]
                and self.columns[index] < self.columns[index - 1]
            )
            if index == self.reward or is_out_of_order:
                break
            if self.extra_names[index] and not keys[index].startswith("_"):
                indices.append(index)
        return indices
