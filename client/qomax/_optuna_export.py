"""Convert a study to an in-memory Optuna study, for Optuna's plots and importances."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    json_to_distribution,
)
from optuna.trial import FrozenTrial, TrialState

import qomax
from qomax._optuna_trials import has_serialized_trial
from qomax.space import Parameter

_STATE_BY_NAME = frozendict(
    open=TrialState.RUNNING, completed=TrialState.COMPLETE, failed=TrialState.FAIL
)

type _Definition = IntDistribution | FloatDistribution | list[Any]
"""A numeric distribution, or the choices of a categorical parameter, which are any JSON values."""
type _Values = dict[tuple[str, str], Any]
"""One trial's parameter values, by arm and parameter name."""


class _Param(NamedTuple):
    """An Optuna parameter. Its distribution contains the values of every trial."""

    name: str
    distribution: BaseDistribution
    is_text: bool
    """Whether the choices are the JSON text of the values."""


def to_optuna_study(study: qomax.Study, *, arm: str | None = None) -> optuna.Study:
    """Copy a study's trials to an in-memory Optuna study, for its plots and importances.

    The arm is the categorical parameter `arm`. A parameter that arms define differently is named
    `ARM.NAME`. Voided, released and expired trials are omitted.

    Args:
        study: The qomax study.
        arm: Include only the trials of this arm, with no parameter for the arm.

    Returns:
        A study with the same name and direction. It does not follow later changes.

    Raises:
        InvalidArgument: The study has no arm `arm`.
    """
    records = [
        record
        for record in study.history()
        if record.state in _STATE_BY_NAME and arm in (None, record.arm)
    ]
    status = study.status()  # Read after the history, so that it has every arm of the records.
    if arm is not None and arm not in status.arms:
        raise qomax.InvalidArgument(f"arm: study {study.name!r} has no arm {arm!r:.80}")
    definitions = {
        (arm_name, name): _convert_parameter(parameter)
        for arm_name, arm_status in status.arms.items()
        for name, parameter in arm_status.space.items()
    }
    rows = [_read_values(record, status.arms[record.arm], definitions) for record in records]
    params = _build_params(rows, definitions, reserved_name="arm" if arm is None else None)
    arm_distribution = CategoricalDistribution(list(status.arms))

    optuna_study = optuna.create_study(study_name=study.name, direction=status.direction)
    for record, row in zip(records, rows, strict=True):
        trial = _build_trial(record)
        if arm is None:
            trial.params["arm"] = record.arm
            trial.distributions["arm"] = arm_distribution
        for key, value in row.items():
            name, distribution, is_text = params[key]
            internal_value = distribution.to_internal_repr(
                _format_text(value) if is_text else value
            )
            trial.params[name] = distribution.to_external_repr(internal_value)
            trial.distributions[name] = distribution
        optuna_study.add_trial(trial)
    return optuna_study


def _convert_parameter(parameter: Parameter) -> _Definition:
    if isinstance(parameter, qomax.Categorical):
        return list(parameter.choices)
    if isinstance(parameter, qomax.Int):
        step = int(parameter.step or 1)
        high = parameter.high - (parameter.high - parameter.low) % step
        return IntDistribution(parameter.low, high, parameter.log, 1 if parameter.log else step)
    # A float step is omitted: Optuna would move `high` to its own grid, with a warning.
    return FloatDistribution(parameter.low, parameter.high, parameter.log)


def _read_values(
    record: qomax.Record, arm: qomax.ArmStatus, definitions: dict[tuple[str, str], _Definition]
) -> _Values:
    """Return the trial's values other than constants. Add the distributions that it stores."""
    constants = arm.params if isinstance(arm.params, dict) else {}
    values = record.params if isinstance(record.params, dict) else {}
    row = {
        (arm.name, name): value
        for name, value in values.items()
        if name not in constants or constants[name] != value
    }
    if has_serialized_trial(record):
        for name, text in record.metadata["optuna"]["distributions"].items():
            distribution: Any = json_to_distribution(text)
            value = record.metadata["params"][name]
            if distribution.single() and str(value) == arm.name:
                row.pop((arm.name, name), None)  # This is `arm_param`.
                continue
            row[arm.name, name] = value
            is_categorical = isinstance(distribution, CategoricalDistribution)
            definitions[arm.name, name] = (
                [*distribution.choices] if is_categorical else distribution
            )
    return row


def _build_params(
    rows: Iterable[_Values],
    definitions: Mapping[tuple[str, str], _Definition],
    reserved_name: str | None,
) -> dict[tuple[str, str], _Param]:
    """Share a parameter between the arms that have it, unless their definitions differ."""
    values_by_name: dict[str, dict[str, list[Any]]] = {}
    for row in rows:
        for (arm, name), value in row.items():
            values_by_name.setdefault(name, {}).setdefault(arm, []).append(value)
    used_names = {*values_by_name, reserved_name}
    params: dict[tuple[str, str], _Param] = {}
    for name, values_by_arm in values_by_name.items():
        keys = [(arm, name) for arm in values_by_arm]
        definition = definitions.get(keys[0])
        if name != reserved_name and all(definitions.get(key) == definition for key in keys):
            values = [value for arm_values in values_by_arm.values() for value in arm_values]
            params |= dict.fromkeys(keys, _build_param(name, definition, values))
            continue
        for arm, values in values_by_arm.items():
            qualified_name = f"{arm}.{name}"
            while qualified_name in used_names:
                qualified_name += "_"
            used_names.add(qualified_name)
            params[arm, name] = _build_param(qualified_name, definitions.get((arm, name)), values)
    return params


def _build_param(name: str, definition: _Definition | None, values: Sequence[Any]) -> _Param:
    """Widen `definition` to contain `values`. Without a definition, infer one from them."""
    if isinstance(definition, list) or not all(map(_is_number, values)):
        choices = [*definition, *values] if isinstance(definition, list) else values
        # Optuna's choices are scalars, and it cannot distinguish True from 1.
        is_text = any(
            isinstance(choice, list | dict) or choice != choice for choice in choices
        ) or (len(set(choices)) < len({(type(choice) is bool, choice) for choice in choices}))
        choices = [*map(_format_text, choices)] if is_text else choices
        return _Param(name, CategoricalDistribution(list(dict.fromkeys(choices))), is_text)
    if definition and all(definition._contains(float(value)) for value in values):
        return _Param(name, definition, is_text=False)
    numbers: Sequence[Any] = [*values, definition.low, definition.high] if definition else values
    low = min(numbers)
    is_log = bool(definition and definition.log) and low > 0
    is_integer = all(isinstance(number, int) for number in numbers)
    distribution = (IntDistribution if is_integer else FloatDistribution)(low, max(numbers), is_log)
    return _Param(name, distribution, is_text=False)


def _is_number(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return type(value) is int and abs(value) <= 2**53  # Optuna stores numbers as floats.


def _format_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _build_trial(record: qomax.Record) -> FrozenTrial:
    """Build a trial without parameters."""
    state = _STATE_BY_NAME[record.state]
    if state == TrialState.FAIL and (record.reason or "").partition(":")[0] == "pruned":
        state = TrialState.PRUNED
    user_attrs = record.metadata
    intermediate_values = {}
    if has_serialized_trial(record):
        user_attrs = record.metadata["user_attrs"]
        intermediate_values = dict(record.metadata["optuna"]["intermediate_values"])
    fields = {name: getattr(record, name) for name in ("id", "source_id", "seed", "cost", "reason")}
    trial = optuna.trial.create_trial(
        state=state,
        value=record.reward,
        user_attrs=user_attrs | {f"qomax.{k}": v for k, v in fields.items() if v is not None},
        intermediate_values=intermediate_values,
    )
    trial.datetime_start = _convert_time(record.started)
    if state.is_finished():
        trial.datetime_complete = _convert_time(record.finished or record.started)
    return trial


def _convert_time(time: datetime) -> datetime:
    """Return the local time without a zone, as Optuna stores it."""
    return time.astimezone().replace(tzinfo=None)
