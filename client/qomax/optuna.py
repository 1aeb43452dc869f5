"""The Optuna integration: qomax selects the arm, and an Optuna study per arm its parameters.

Each result stores its Optuna trial as metadata. Workers therefore share their results through the
qomax study, and need no Optuna storage.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import SupportsFloat

try:
    import optuna
except ModuleNotFoundError as error:
    error.add_note(
        "qomax.optuna requires Optuna: run `pip install optuna`, or use the `optuna` extra"
    )
    raise

from optuna.distributions import BaseDistribution
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, TPESampler

import qomax
from qomax._converters import convert_number, convert_strings
from qomax._optuna_export import to_optuna_study
from qomax._optuna_trials import (
    ArmCache,
    ArmTrial,
    DistributionChanged,
    InvalidObjective,
    serialize_trial,
)
from qomax._sync import run_sync

__all__ = ["optimize", "to_optuna_study"]


def optimize(
    study: qomax.Study,
    objective: Callable[[optuna.Trial], SupportsFloat],
    arm_param: str,
    *,
    sampler: Callable[..., BaseSampler] = TPESampler,
    pruner: BasePruner | None = None,
    n_trials: int | None = None,
    timeout: float | None = None,
    trial_timeout: float | None = None,
    arms: Iterable[str] | None = None,
    show_progress: bool = False,
) -> None:
    """Run `study.optimize` with an Optuna objective. Any number of workers can call this.

    Args:
        study: The qomax study.
        objective: A function that receives an `optuna.Trial` and returns the reward. It can
            set `trial.cost`, as with a qomax trial.
        arm_param: The name of the objective's categorical parameter whose choices are the arms.
        sampler: A sampler class or factory, called as `sampler(seed=trial.seed)` for each trial.
        pruner: The pruner. The default is Optuna's. qomax records a pruned trial as failed.
        n_trials: The maximum number of trials for this call.
        timeout: The number of seconds after which this call starts no more trials.
        trial_timeout: The number of seconds after which a running trial fails.
        arms: The names of the arms that this worker can run. The default is all.
        show_progress: Whether to show a progress bar with the best reward, on standard error.

    Raises:
        InvalidArgument: `sampler` is an instance. Also, after releasing the trial, if the
            objective does not suggest `arm_param` with the trial's arm among its choices, a
            categorical choice is not a JSON or NumPy scalar, or a suggestion excludes the value
            that the arm's search space gave.
    """
    if isinstance(sampler, BaseSampler):  # Workers that share a seed would sample the same values.
        raise qomax.InvalidArgument(
            "sampler: must be a class or a function that accepts `seed`, such as "
            f"functools.partial({type(sampler).__name__}, ...), not a sampler instance"
        )
    arms = None if arms is None else convert_strings("arms", arms)
    worker = _Worker(study, objective, arm_param, sampler, pruner, arms)
    try:
        study.optimize(
            worker.evaluate_trial,
            n_trials=n_trials,
            timeout=timeout,
            trial_timeout=trial_timeout,
            arms=arms,
            show_progress=show_progress,
        )
    except _StopWorker:
        pass
    except InvalidObjective as error:
        raise qomax.InvalidArgument(str(error)) from None


class _StopWorker(BaseException):
    """Ends `Study.optimize`, which would treat an `Exception` as a failed trial."""


@dataclass
class _Worker:
    study: qomax.Study
    objective: Callable[[optuna.Trial], SupportsFloat]
    arm_param: str
    create_sampler: Callable[..., BaseSampler]
    pruner: BasePruner | None
    arms: list[str] | None
    cache_by_arm: dict[str, ArmCache] = field(default_factory=dict)

    def evaluate_trial(self, trial: qomax.Trial) -> SupportsFloat | None:
        changed_distributions: dict[str, BaseDistribution] = {}
        while True:
            status = self.study.status()
            cache = self._refresh_cache(status, trial.arm, changed_distributions)
            cache.optuna_study.sampler = self.create_sampler(seed=trial.seed)
            stored_params = trial.params if status.arms[trial.arm].space else {}
            optuna_trial = ArmTrial(cache, trial, stored_params, changed_distributions)
            with suppress(DistributionChanged):
                return self._run_objective(trial, optuna_trial, cache)

    def _refresh_cache(
        self, status: qomax.Status, arm: str, changed_distributions: Mapping[str, BaseDistribution]
    ) -> ArmCache:
        """Return the cache of `arm`, updated with the results of all workers."""
        arm_status = status.arms[arm]
        cache = self.cache_by_arm.get(arm)
        # Optuna can neither delete nor change a trial, so the cache must be rebuilt instead.
        if not cache or cache.voided_count != arm_status.voided or changed_distributions:
            distributions = (cache.distributions if cache else {}) | dict(changed_distributions)
            optuna_study = optuna.create_study(
                study_name=arm, direction=status.direction, pruner=self.pruner
            )
            cache = ArmCache(optuna_study, self.arm_param, arm_status.voided, distributions)
            self.cache_by_arm[arm] = cache
        cache.discard_running_trials()
        cache.fetch_results(self.study, expected_count=arm_status.completed + arm_status.failed)
        return cache

    def _run_objective(
        self, trial: qomax.Trial, optuna_trial: ArmTrial, cache: ArmCache
    ) -> SupportsFloat | None:
        optuna_study = cache.optuna_study
        # `Study.stop` requires the first flag, and sets the second.
        optuna_study._thread_local.in_optimize_loop = True
        optuna_study._stop_flag = False
        reward = None
        failure: object = None
        try:
            reward = convert_number("reward", self.objective(optuna_trial))
        except optuna.TrialPruned as error:
            failure = f"pruned: {error}".removesuffix(": ")
        except Exception:
            frozen_trial = cache.finish_trial(trial.id, optuna_trial, reward=None)
            trial.metadata.update(serialize_trial(frozen_trial, optuna_trial.number))
            raise
        else:
            if self.arm_param not in optuna_trial.params:
                raise InvalidObjective(
                    f"arm_param: the objective must suggest {self.arm_param!r}, "
                    f"but its parameters are {optuna_trial.params}"
                )
        is_stopped = optuna_study._stop_flag
        frozen_trial = cache.finish_trial(trial.id, optuna_trial, reward)
        trial.metadata.update(serialize_trial(frozen_trial, optuna_trial.number))
        # A sampler's `constraints_func` runs, and a sampler stops, when the trial is finished.
        is_exhausted = optuna_study._stop_flag and not is_stopped
        if not failure and any(value > 0 for value in frozen_trial.constraints.values()):
            failure = "infeasible"

        if failure:
            trial.fail(failure, expected=True)
        elif reward is not None and (is_stopped or is_exhausted):
            # Unlike `report`, this stores the reward despite an invalid cost.
            result = trial._build_result(reward=reward, seconds=trial._measure_seconds())
            run_sync(trial._submit_result(result))
        if is_stopped or (is_exhausted and not self._pause_unless_last(trial.arm)):
            raise _StopWorker
        return reward

    def _pause_unless_last(self, arm: str) -> bool:
        """Pause `arm`, unless workers would then wait forever. Return whether this one has more."""
        self.study.pause_arm(arm)
        active_arms = {
            name for name, status in self.study.status().arms.items() if not status.paused
        }
        if not active_arms:
            self.study.resume_arm(arm)
        return not active_arms.isdisjoint(self.arms or active_arms)
