"""Convert a page of trial messages to the columns that every export format writes.

`Record` has the same fields. Columns are several times faster, because JSON stays text and times
are converted as arrays.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from qomax.records import STATE_BY_CODE
from qomax.v1 import qomax_pb2 as pb

type ColumnType = Literal["text", "id", "json", "time", "int", "float", "bool", "mixed"]
type Schema = Mapping[str, ColumnType]
type Columns = dict[str, Any]
"""By name, a list in which None is a missing value. A `time` column is a `datetime64` array."""

TRIAL_SCHEMA: Schema = frozendict(
    id="id",
    arm="text",
    state="text",
    reward="float",
    seed="int",
    metadata="json",
    reason="text",
    worker="text",
    started="time",
    finished="time",
    seconds="float",
    params="json",
    cost="float",
    source_id="id",
    direction="text",
)


def build_columns(page: pb.ListTrialsResponse, direction: str) -> Columns:
    trials = list(page.trials)
    started = np.array([trial.started for trial in trials])
    finished = np.array(_read_optional_numbers(trials, "finished"), float)
    seconds = np.maximum(finished - started, 0).round(6)
    return {
        "id": [trial.id for trial in trials],
        "arm": [trial.arm for trial in trials],
        "state": [STATE_BY_CODE[trial.state] for trial in trials],
        "reward": _read_optional_numbers(trials, "reward"),
        "seed": _read_optional_numbers(trials, "seed"),
        "metadata": [trial.metadata_json or None for trial in trials],
        "reason": [trial.reason or None for trial in trials],
        "worker": [trial.worker for trial in trials],
        "started": _convert_times(started),
        "finished": _convert_times(finished),
        "seconds": np.ma.masked_invalid(seconds).tolist(),
        "params": [trial.params_json or None for trial in trials],
        "cost": [trial.cost if trial.HasField("cost") else None for trial in trials],
        "source_id": [trial.source_id or None for trial in trials],
        "direction": [direction] * len(trials),
    }


def format_times(times: NDArray[np.datetime64], missing: str | None) -> list[str | None]:
    """Return ISO 8601 text. It always has microseconds, because pandas infers a single format."""
    texts = np.datetime_as_string(times).tolist()
    return [missing if text == "NaT" else f"{text}+00:00" for text in texts]


def _read_optional_numbers(trials: Sequence[pb.TrialRecord], field: Any) -> list[float | None]:
    values = map(attrgetter(field), trials)
    return [
        value if value or trial.HasField(field) else None
        for value, trial in zip(values, trials, strict=True)
    ]


def _convert_times(timestamps: NDArray[np.float64]) -> NDArray[np.datetime64]:
    """Round to microseconds exactly as `datetime.fromtimestamp` does. NaN becomes NaT."""
    fractions, seconds = np.modf(timestamps)
    microseconds = np.rint(fractions * 1e6).astype("timedelta64[us]")
    return np.asarray(seconds.astype("datetime64[s]") + microseconds)
