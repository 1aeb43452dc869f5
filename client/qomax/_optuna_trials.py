"""The Optuna trials of one arm: their in-memory study, and their encoding as metadata."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, SupportsFloat, override

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    check_distribution_compatibility,
    distribution_to_json,
    json_to_distribution,
)
from optuna.trial import FrozenTrial, TrialState

import qomax
from qomax._converters import encode_metadata
from qomax._optuna_imports import ImportedResults

_MAX_REPR_LENGTH = 200


class InvalidObjective(BaseException):
    """The objective does not match the study. Unlike an `Exception`, it releases the trial."""


class DistributionChanged(BaseException):
    """A suggestion is incompatible with the cached trials, so the objective must restart."""


class ArmCache:
    """The results of one arm, as an in-memory Optuna study that is named after the arm."""

    def __init__(
        self,
        optuna_study: optuna.Study,
        arm_param: str,
        voided_count: int,
        distributions: dict[str, BaseDistribution],
    ) -> None:
        self.optuna_study = optuna_study
        self.arm_param = arm_param
        self.voided_count = voided_count
        self.distributions = distributions
        """By parameter name, a distribution that is compatible with every cached trial."""
        self.imported_results = ImportedResults(optuna_study, arm_param)
        self._trial_ids: set[str] = set()
        self._resume_trial_id: str | None = None
        """The start of the next incremental read. The arm's earlier trials were all closed."""

    def fetch_results(self, study: qomax.Study, expected_count: int) -> None:
        """Read the history of `study` if fewer than `expected_count` results are cached."""
        # An incremental read usually suffices. A late or imported result requires a full scan.
        for start_trial_id in (self._resume_trial_id, None):
            if len(self._trial_ids) < expected_count:
                self._add_records(study.history(start=start_trial_id))

    def discard_running_trials(self) -> None:
        """Hide from the sampler the trials that timed out. Their stored results replace them."""
        for trial in self.optuna_study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            self.optuna_study._storage.set_trial_state_values(trial._trial_id, TrialState.FAIL)

    def finish_trial(self, trial_id: str, trial: ArmTrial, reward: float | None) -> FrozenTrial:
        """Record the outcome of a trial that this worker evaluated."""
        self._trial_ids.add(trial_id)
        if reward is not None and math.isfinite(reward):
            return self.optuna_study.tell(trial.local_number, reward)
        # Samplers ignore failed trials and resample their region, but they avoid pruned ones.
        # A `constraints_func` may fail on the incomplete trial, which Optuna finishes regardless.
        with suppress(Exception):
            self.optuna_study.tell(trial.local_number, state=TrialState.PRUNED)
        return trial.storage.get_trial(trial._trial_id)

    def _add_records(self, records: Iterable[qomax.Record]) -> None:
        found_open_trial = False
        for record in records:
            if record.arm != self.optuna_study.study_name:
                continue
            if not found_open_trial:
                self._resume_trial_id = record.id
                found_open_trial = record.state == "open"
            if record.state in ("completed", "failed") and record.id not in self._trial_ids:
                self._trial_ids.add(record.id)
                if has_serialized_trial(record):
                    with suppress(ValueError):  # A value is outside of the current distribution.
                        self.optuna_study.add_trial(self._deserialize_trial(record.metadata))
                else:
                    self.imported_results.add_record(record)

    def _deserialize_trial(self, metadata: Mapping[str, Any]) -> FrozenTrial:
        fields = metadata["optuna"]
        params = metadata["params"]
        distributions = {}
        for name, value in params.items():
            if name == self.arm_param:
                distribution: BaseDistribution = CategoricalDistribution([value])
            elif name in fields["distributions"]:
                distribution = json_to_distribution(fields["distributions"][name])
            else:
                continue
            current = self.distributions.setdefault(name, distribution)
            distributions[name] = distribution if _is_compatible(current, distribution) else current
        return optuna.trial.create_trial(
            state=TrialState.PRUNED if fields["value"] is None else TrialState.COMPLETE,
            value=fields["value"],
            params={name: params[name] for name in distributions},
            distributions=distributions,
            intermediate_values=dict(fields["intermediate_values"]),
            user_attrs=metadata["user_attrs"],
            system_attrs=fields["system_attrs"],
        )


class ArmTrial(optuna.Trial):
    """A new trial of `cache`. It validates each suggestion, before the objective trains a model."""

    def __init__(
        self,
        cache: ArmCache,
        trial: qomax.Trial,
        stored_params: dict[str, Any],
        changed_distributions: dict[str, BaseDistribution],
    ) -> None:
        """Suggestions return the values in `stored_params`, which the history has for `trial`."""
        study = cache.optuna_study
        study._thread_local.cached_all_trials = None  # As in `Study.ask`.
        super().__init__(study, study._storage.create_new_trial(study._study_id))
        self._fixed_params = stored_params
        self.local_number = super().number
        self._number = int(trial.id.partition("-")[0])
        self._qomax_trial = trial
        self._cache = cache
        self._changed_distributions = changed_distributions
        trial.metadata.update(serialize_trial(self._cached_frozen_trial, self._number))

    @property
    @override
    def number(self) -> int:
        """The number of the qomax trial, which is unique across arms and workers."""
        return self._number

    @property
    def cost(self) -> SupportsFloat | None:
        """The `cost` of the qomax trial, which the objective can set."""
        return self._qomax_trial.cost

    @cost.setter
    def cost(self, cost: SupportsFloat | None) -> None:
        self._qomax_trial.cost = cost

    @override
    def _suggest(self, name: str, distribution: BaseDistribution) -> Any:
        if name == self._cache.arm_param:
            # A single choice keeps the distribution constant when arms are added.
            return self._suggest_choice(name, [self._find_arm_choice(distribution)])
        if isinstance(distribution, CategoricalDistribution):
            return self._suggest_choice(name, list(distribution.choices))
        return self._suggest_compatible(name, distribution)

    def _find_arm_choice(self, distribution: BaseDistribution) -> Any:
        arm = self.study.study_name
        choices: Iterable[Any] = ()
        if isinstance(distribution, CategoricalDistribution):
            choices = distribution.choices
        elif isinstance(distribution, optuna.distributions.IntDistribution):
            choices = range(distribution.low, distribution.high + 1, distribution.step)
        for choice in choices:
            if str(choice) == arm:
                return choice
        raise InvalidObjective(
            f"arm_param: the objective must suggest {self._cache.arm_param!r} with {arm!r} among "
            f"its choices, which are {choices!r:.200}; update the script, or pause the arm"
        )

    def _suggest_choice(self, name: str, choices: list[Any]) -> Any:
        """Sample from the JSON equivalents of `choices`, and return the original choice."""
        distribution = CategoricalDistribution([_convert_choice(name, c) for c in choices])
        value = self._suggest_compatible(name, distribution)
        return choices[int(distribution.to_internal_repr(value))]

    def _suggest_compatible(self, name: str, distribution: BaseDistribution) -> Any:
        current = self._cache.distributions.setdefault(name, distribution)
        if name not in self._changed_distributions and not _is_compatible(current, distribution):
            self._changed_distributions[name] = distribution
            raise DistributionChanged
        if name in self._fixed_params and not _is_member(self._fixed_params[name], distribution):
            raise InvalidObjective(
                f"the search space of arm {self.study.study_name!r} gave {name!r} the value "
                f"{self._fixed_params[name]!r:.80}, which is outside of the objective's "
                f"{distribution!r:.200}; make the two definitions match"
            )
        self._cache.imported_results.add_distribution(name, distribution)
        is_new = name not in self._cached_frozen_trial.params
        value = super()._suggest(name, distribution)
        if is_new:
            # A trial that times out is stored with the metadata that it has at that time.
            fields = self._qomax_trial.metadata
            fields["params"][name] = value
            fields["optuna"]["distributions"][name] = distribution_to_json(distribution)
        return value


def _is_member(value: Any, distribution: BaseDistribution) -> bool:
    try:
        return distribution._contains(distribution.to_internal_repr(value))
    except ValueError:
        return False


def _is_compatible(first: BaseDistribution, second: BaseDistribution) -> bool:
    try:
        check_distribution_compatibility(first, second)
    except ValueError:
        return False
    return True


def _convert_choice(name: str, choice: Any) -> Any:
    value = choice.tolist() if hasattr(choice, "tolist") else choice
    if not isinstance(value, str | int | float | None):
        raise InvalidObjective(
            f"the choices of {name!r} must be strings, numbers, booleans or None, "
            f"so that other workers can decode them, not {choice!r:.80}"
        )
    return value


def serialize_trial(trial: FrozenTrial, number: int) -> dict[str, Any]:
    """Return the metadata of `trial`. To fit the size limit, shrink everything but its params."""
    intermediate_values = sorted(trial.intermediate_values.items())
    user_attrs = {str(key): _convert_attr(value) for key, value in trial.user_attrs.items()}
    system_attrs = dict(trial.system_attrs)
    metadata = {
        "number": number,
        "params": dict(trial.params),
        "user_attrs": user_attrs,
        "optuna": {
            "value": trial.value if trial.state == TrialState.COMPLETE else None,
            "distributions": {
                name: distribution_to_json(distribution)
                for name, distribution in trial.distributions.items()
            },
            "intermediate_values": intermediate_values,
            "system_attrs": system_attrs,
        },
    }
    while not _is_valid_metadata(metadata):
        sizes = [
            (len(repr(value)), key, attrs)
            for attrs in (user_attrs, system_attrs)
            for key, value in attrs.items()
        ]
        size, key, attrs = max(sizes, key=lambda item: item[0], default=(0, "", {}))
        if len(intermediate_values) > 2 and len(repr(intermediate_values)) > size:
            # Strides that are powers of two leave steps that pruners can compare across trials.
            intermediate_values[:-1] = intermediate_values[:-1:2]
        elif attrs:
            del attrs[key]
        else:
            break
    return metadata


def has_serialized_trial(record: qomax.Record) -> bool:
    """Return whether the metadata of `record` is from `serialize_trial`."""
    return record.metadata.keys() >= {"params", "user_attrs", "optuna"}


def _is_valid_metadata(metadata: Mapping[str, Any]) -> bool:
    try:
        encode_metadata(metadata)
    except qomax.InvalidArgument:
        return False
    return True


def _convert_attr(value: Any) -> object:
    """Replace a value that cannot be stored, such as a model, with its truncated `repr`."""

    def convert_object(item: Any) -> object:
        return item.tolist() if hasattr(item, "tolist") else repr(item)[:_MAX_REPR_LENGTH]

    with suppress(TypeError, ValueError, RecursionError):
        converted = json.loads(json.dumps(value, default=convert_object))
        if _is_valid_metadata({"user_attrs": {"": converted}}):
            return converted
    return repr(value)[:_MAX_REPR_LENGTH]
