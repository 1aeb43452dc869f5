"""Chart an arm's reward against each of its parameters, and rank them by importance."""

import asyncio
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from qomax_server.formatting import format_number
from qomax_server.monitor.page.analysis import load_policy_state
from qomax_server.monitor.page.fields import format_value
from qomax_server.monitor.page.scales import CategoryScale, Scale
from qomax_server.monitor.page.svg import Marker, render_chart
from qomax_server.monitor.page.trial_reading import iterate_trials, sample_trial_numbers
from qomax_server.policies.scores import TOP_SCORE_COUNT
from qomax_server.samplers.conditions import Axis
from qomax_server.samplers.domains import Choices, is_finite_number
from qomax_server.samplers.space import Categorical, Int, Parameter, SearchSpace
from qomax_server.store import Store
from qomax_server.store.studies import StoredStudy
from qomax_server.study.best_trials import list_best_numbers
from qomax_server.time_slicing import TimeSlicer
lazy from qomax_server.monitor.page.importance import compute_importances

MIN_IMPORTANCE_RESULT_COUNT = 20
_SAMPLED_TRIAL_COUNT = 2000
_MAX_RESULTS_PER_ARM = 400
_INCLUDED_BEST_COUNT = 10
_MAX_CHART_COUNT = 24
_OUTLIER_FRACTION = 0.05
_CHART_SIZE = (300, 190)
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class _Result(NamedTuple):
    number: int
    reward: float
    values: list[float]
    """By axis, the number or the choice's index, or NaN if the trial has none."""


class ParameterChart(NamedTuple):
    name: str
    importance: float | None
    svg: str


class ParameterPanel(NamedTuple):
    arm: int
    result_count: int
    parameter_count: int
    charts: list[ParameterChart]
    """By descending importance."""
    has_outliers: bool


class ParameterLoader:
    def __init__(self, *arms: int) -> None:
        self._arms = arms

    async def load(self, store: Store, stored: StoredStudy) -> list[ParameterPanel]:
        if not self._arms:
            return []
        space_by_arm = {}
        time_slicer = TimeSlicer()
        for arm in self._arms:
            space_by_arm[arm] = stored.settings.arms[arm].get_search_space()
            await time_slicer.yield_if_due()
        results_by_arm: dict[int, list[_Result]] = {arm: [] for arm in self._arms}
        numbers = await self._select_trial_numbers(store, stored)
        async for trial, _ in iterate_trials(store, stored, numbers, max_text_length=0):
            results = results_by_arm.get(trial.arm)
            if results is None or len(results) == _MAX_RESULTS_PER_ARM:
                continue
            if trial.state == "completed" and trial.reward is not None and trial.params:
                params = json.loads(trial.params)
                if isinstance(params, dict):
                    values = [_encode_value(axis, params) for axis in space_by_arm[trial.arm].axes]
                    results.append(_Result(trial.number, trial.reward, values))
        return [
            await _build_panel(arm, space_by_arm[arm], results, stored.settings.sign)
            for arm, results in results_by_arm.items()
        ]

    async def _select_trial_numbers(self, store: Store, stored: StoredStudy) -> list[int]:
        """Return each arm's best trials, which a sample would miss, and then a uniform sample."""
        ranges = stored.summary.list_number_ranges()
        numbers = []
        if sum(map(len, ranges)) > _MAX_RESULTS_PER_ARM:
            state, _ = await load_policy_state(store, stored)
            for arm in self._arms:
                has_few_results = stored.summary.arms[arm].completed <= TOP_SCORE_COUNT
                count = TOP_SCORE_COUNT if has_few_results else _INCLUDED_BEST_COUNT
                numbers += list_best_numbers(state, count, arm) if state else []
        return list(dict.fromkeys(numbers + sample_trial_numbers(ranges, _SAMPLED_TRIAL_COUNT)))


def _encode_value(axis: Axis, params: dict[str, Any]) -> float:
    if axis.name in params:
        value = params[axis.name]
        if isinstance(axis.domain, Choices):
            with suppress(ValueError):  # The choice was removed from the space.
                return axis.domain.get_index(value)
        elif is_finite_number(value):
            return float(value)
    return math.nan


async def _build_panel(
    arm: int, space: SearchSpace, results: list[_Result], sign: int
) -> ParameterPanel:
    results = sorted(results, key=lambda result: (sign * result.reward, result.number))
    if not results:
        return ParameterPanel(arm, 0, len(space.axes), [], has_outliers=False)
    importances: Sequence[float | None] = [None] * len(space.axes)
    if len(results) >= MIN_IMPORTANCE_RESULT_COUNT:
        importances = await asyncio.to_thread(_compute_importances, space, results)
    rewards = _clip_worst_outliers([result.reward for result in results])
    y_scale = Scale.from_values(rewards)
    indices = sorted(range(len(space.axes)), key=lambda index: -(importances[index] or 0))
    charts = []
    time_slicer = TimeSlicer()
    for index in indices[:_MAX_CHART_COUNT]:
        name = space.axes[index].name
        x_scale = _create_x_scale(space.parameters[name], [r.values[index] for r in results])
        jitter = 0.5 if isinstance(x_scale, CategoryScale) else 0
        markers = []
        for result, reward in zip(results, rewards, strict=True):
            if not math.isnan(value := result.values[index]):
                kind = "best" if result is results[-1] else "point"
                markers.append(
                    Marker(
                        f"{format_number(result.reward)} in trial {result.number}",
                        kind if reward == result.reward else "outlier",
                        (value + jitter * (result.number * _GOLDEN_RATIO % 1 - 0.5), reward),
                        result.number,
                    )
                )
        await time_slicer.yield_if_due()
        svg = render_chart(
            lines=(),
            markers=markers,
            x_scale=x_scale,
            y_scale=y_scale,
            x_title="",
            size=_CHART_SIZE,
        )
        charts.append(ParameterChart(name, importances[index], svg))
        await time_slicer.yield_if_due()
    has_outliers = rewards[0] != results[0].reward
    return ParameterPanel(arm, len(results), len(space.axes), charts, has_outliers)


def _compute_importances(space: SearchSpace, results: list[_Result]) -> list[float]:
    """Run this in a thread, which then also imports NumPy."""
    return compute_importances(
        list(zip(*(result.values for result in results), strict=True)),
        [result.reward for result in results],
        is_categorical=[isinstance(axis.domain, Choices) for axis in space.axes],
        parents=[next(iter(axis.conditions), None) for axis in space.axes],
    )


def _clip_worst_outliers(rewards: list[float]) -> list[float]:
    """Clip the first 5% of `rewards`, which are sorted worst first, if they dwarf the others."""
    count = int(_OUTLIER_FRACTION * len(rewards))
    bound = rewards[count]
    if abs(rewards[0] - bound) > abs(bound - rewards[-1]) > 0:
        return [bound] * count + rewards[count:]
    return rewards


def _create_x_scale(parameter: Parameter, values: list[float]) -> Scale | CategoryScale:
    if isinstance(parameter, Categorical):
        return CategoryScale([format_value(choice) for choice in parameter.choices])
    # Earlier results can lie outside of a space that was changed since.
    bounds = [parameter.low, parameter.high, *(value for value in values if not math.isnan(value))]
    return Scale(
        min(bounds),
        max(bounds),
        is_logarithmic=parameter.log and min(bounds) > 0,
        is_integer=isinstance(parameter, Int),
    )
