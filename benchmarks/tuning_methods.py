"""The methods that the tuning benchmark compares, behind one ask-and-tell interface."""

import functools
import heapq
import math
import random
import uuid
import warnings
from typing import Any, Protocol

import optuna

import qomax
import qomax_server
from benchmarks.tuning_tasks import Params, Space, Task
from qomax_server.files.search_space import parse_space
from qomax_server.policies import FAILED_SCORE, create_policy
from qomax_server.study.settings import SEARCH_SPACE_POLICY

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)

type Suggestion = tuple[Any, str, Params]
"""A handle for `tell`, an arm and its parameters."""


class Method(Protocol):
    def ask(self) -> Suggestion: ...

    def tell(self, handle: Any, loss: float) -> None:
        """Record a result. A `loss` of NaN is a failure."""


class QoMax:
    """A study with default settings, on a real server."""

    def __init__(self, spaces: dict[str, Space], seed: int, budget: int) -> None:
        arms = {arm: parse_space(space) for arm, space in spaces.items()}
        self._study = _get_client().create_study(
            uuid.uuid4().hex, arms, direction="minimize", budget=budget, seed=seed
        )

    def ask(self) -> Suggestion:
        trial = self._study.next_arm()
        return trial, trial.arm, trial.params

    def tell(self, handle: qomax.Trial, loss: float) -> None:
        handle.report(loss)


class TPE:
    """Optuna's default sampler, with the arm as a categorical parameter."""

    def __init__(self, spaces: dict[str, Space], seed: int, budget: int) -> None:
        self._spaces = spaces
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))

    def ask(self) -> Suggestion:
        trial = self._study.ask()
        return trial, *suggest_configuration(trial, self._spaces)

    def tell(self, handle: optuna.Trial, loss: float) -> None:
        _tell_optuna(handle, loss)


class GaussianProcessPerArm:
    """One Optuna `GPSampler` per arm, with qomax's policy selecting the arm. It needs PyTorch."""

    def __init__(self, spaces: dict[str, Space], seed: int, budget: int) -> None:
        self._spaces = list(spaces.items())
        self._studies = [
            optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed + index))
            for index in range(len(spaces))
        ]
        self._policy = create_policy(SEARCH_SPACE_POLICY, len(spaces), seed=seed, budget=budget)
        for index, space in enumerate(spaces.values()):
            self._policy.set_dimension(index, len(space))

    def ask(self) -> Suggestion:
        [(index, _)] = self._policy.select_arms(1)
        self._policy.start_pulls(index, 1)
        trial = self._studies[index].ask()
        return (index, trial), *suggest_configuration(trial, dict([self._spaces[index]]))

    def tell(self, handle: tuple[int, optuna.Trial], loss: float) -> None:
        index, trial = handle
        self._policy.observe_scores(index, [FAILED_SCORE if math.isnan(loss) else -loss], 0)
        _tell_optuna(trial, loss)


METHODS = {"qomax": QoMax, "tpe": TPE, "gp": GaussianProcessPerArm}


def run_search(
    method_name: str, task: Task, seed: int, budget: int, worker_count: int = 1
) -> list[float]:
    """Return, after each result, the noise-free loss of the trial with the lowest observed loss.

    Workers are simulated: each trial takes a log-normal time, whatever its parameters.
    """
    method: Method = METHODS[method_name](task.spaces, seed, budget)
    generator = random.Random(seed)
    running: list[tuple[float, Suggestion]] = []
    now = 0.0
    best_loss = incumbent_loss = math.inf
    incumbent_losses: list[float] = []
    while len(incumbent_losses) < budget:
        while len(running) < min(worker_count, budget - len(incumbent_losses)):
            heapq.heappush(running, (now + generator.lognormvariate(0, 1), method.ask()))
        now, (handle, arm, params) = heapq.heappop(running)
        try:
            loss = task.objective(arm, params)
        except ValueError:  # scikit-learn's error for a fit that diverges.
            loss = math.nan
        method.tell(handle, loss if math.isfinite(loss) else math.nan)
        if loss < best_loss:
            best_loss = loss
            incumbent_loss = task.noise_free_objective(arm, params)
        incumbent_losses.append(incumbent_loss)
    return incumbent_losses


def suggest_configuration(trial: optuna.Trial, spaces: dict[str, Space]) -> tuple[str, Params]:
    """Suggest an arm and its active parameters. A space must list parents before children."""
    arms = list(spaces)
    arm = trial.suggest_categorical("arm", arms) if len(arms) > 1 else arms[0]
    params: dict[str, Any] = {}
    for name, table in spaces[arm].items():
        if any(params.get(key) not in values for key, values in table.get("when", {}).items()):
            continue
        arguments = {key: value for key, value in table.items() if key not in ("type", "when")}
        params[name] = getattr(trial, f"suggest_{table['type']}")(f"{arm}.{name}", **arguments)
    return arm, params


def _tell_optuna(trial: optuna.Trial, loss: float) -> None:
    if math.isnan(loss):
        trial.study.tell(trial, state=optuna.trial.TrialState.FAIL)
    else:
        trial.study.tell(trial, loss)


@functools.cache
def _get_client() -> qomax.Client:
    return qomax_server.local()
