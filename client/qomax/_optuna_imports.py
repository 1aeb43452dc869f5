"""Results that did not run through `qomax.optuna`, such as imported ones, for an arm's sampler."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

import qomax

_COLUMN_PREFIX = "params_"
"""Release 0.1.0 imported the parameter columns of Optuna's `trials_dataframe` as metadata."""


@dataclass
class _Result:
    reward: float | None
    values: Mapping[str, Any]
    trial: FrozenTrial | None = None


class ImportedResults:
    """Results whose parameters have values but no distributions.

    Only the objective has the distributions. So a result joins `optuna_study` once one of its
    parameters has been suggested, and gains the others as they are.
    """

    def __init__(self, optuna_study: optuna.Study, arm_param: str) -> None:
        self._optuna_study = optuna_study
        self._arm_param = arm_param
        self._results: list[_Result] = []
        self._distributions: dict[str, BaseDistribution] = {}

    def add_record(self, record: qomax.Record) -> None:
        values = {
            key.removeprefix(_COLUMN_PREFIX): value
            for key, value in record.metadata.items()
            if key.startswith(_COLUMN_PREFIX)
        }
        if isinstance(record.params, dict):
            values |= record.params
        if values:
            self._results.append(result := _Result(record.reward, values))
            for name in self._distributions:
                self._set_param(result, name)

    def add_distribution(self, name: str, distribution: BaseDistribution) -> None:
        """Give the parameter `name` to the results whose value is in `distribution`."""
        if name != self._arm_param and name not in self._distributions:
            self._distributions[name] = distribution
            for result in self._results:
                self._set_param(result, name)

    def _set_param(self, result: _Result, name: str) -> None:
        distribution = self._distributions[name]
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            value = _convert_value(result.values[name], distribution)
            result.trial = result.trial or self._create_trial(result.reward)
            result.trial.params[name] = value
            result.trial.distributions[name] = distribution

    def _create_trial(self, reward: float | None) -> FrozenTrial:
        """Add a trial, and return the storage's own object, through which it can be changed."""
        study = self._optuna_study
        state = TrialState.PRUNED if reward is None else TrialState.COMPLETE
        template = optuna.trial.create_trial(state=state, value=reward)
        study._thread_local.cached_all_trials = None
        return study._storage.get_trial(study._storage.create_new_trial(study._study_id, template))


def _convert_value(value: Any, distribution: BaseDistribution) -> Any:
    """Return the member of `distribution` for `value`, whose type a file may have changed."""
    if isinstance(distribution, CategoricalDistribution):
        # Equal text precedes equal value, because 1 == True. An equal type precedes both.
        matches = [choice for choice in distribution.choices if str(choice) == str(value)]
        value = max(matches, key=lambda choice: type(choice) is type(value), default=value)
    internal_value = distribution.to_internal_repr(value)
    if not distribution._contains(internal_value):
        raise ValueError(f"{value!r} is outside of {distribution}")
    return distribution.to_external_repr(internal_value)
