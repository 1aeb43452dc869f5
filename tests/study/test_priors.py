"""What a prior takes from its sources, and how it starts a search."""

import json
import math

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from benchmarks.simulated_study import create_study, run_study
from qomax_server.errors import InvalidArgument
from qomax_server.store import codec
from qomax_server.study import prior_sources
from qomax_server.study.priors import ArmPrior, Prior

UNIT = {"type": "float", "low": 0, "high": 1}
NO_SPACES = {"a": {}, "b": {}, "c": {}}


def run_source(spaces, objective, budget=30, **fields):
    study = create_study(spaces, budget=budget, **fields)
    run_study(study, objective)
    return study


def run_constant_source(reward_by_arm, **fields):
    spaces = {arm: {} for arm in reward_by_arm}
    return run_source(spaces, lambda arm, _: (reward_by_arm[arm], 1.0), **fields)


def run_peak_source(peak, space=frozendict(x=UNIT), **fields):
    return run_source({"a": dict(space)}, lambda _, p: (-abs(p["x"] - peak), 1.0), 15, **fields)


def list_first_values(sources, peak, budget):
    study = create_study({"a": {"x": UNIT}}, sources, budget=budget)
    return [r.params["x"] for r in run_study(study, lambda _, p: (-abs(p["x"] - peak), 1.0))]


def get_best_value(source):
    return source.policy_state.samplers[0].find_best_configuration()["x"]


def test_stored_format_is_pinned():
    prior = Prior(("old",), {2: ArmPrior(0.5, -1.0, ('{"x":1}',)), 3: ArmPrior(0.0)})
    blob = (
        b"\x82\xabstudy_names\x91\xa3old\xa4arms\x82"
        b"\x02\x83\xa8log_rank\xcb?\xe0\0\0\0\0\0\0\xa8log_cost\xcb\xbf\xf0\0\0\0\0\0\0"
        b'\xaeconfigurations\x91\xa7{"x":1}'
        b"\x03\x81\xa8log_rank\xcb\0\0\0\0\0\0\0\0"
    )
    assert msgpack.encode(prior) == blob
    settings = replace(create_study(NO_SPACES).settings, prior=prior)
    assert blob in codec.encode_settings(settings)
    assert codec.decode_settings(codec.encode_settings(settings)) == settings


def test_prior_depends_on_no_scale_direction_order_or_other_arm():
    source = run_constant_source({"a": 1, "b": 3, "c": 2})
    other = run_constant_source({"z": -1e9, "c": 50, "b": 0.1, "a": 7e5}, direction="minimize")
    prior = create_study(NO_SPACES, [source]).settings.prior
    assert prior == create_study(NO_SPACES, [other]).settings.prior
    assert sorted(prior.arms, key=lambda arm: prior.arms[arm].log_rank) == [1, 2, 0]


def test_arm_with_only_failures_ranks_last_and_has_no_cost():
    source = run_constant_source({"a": math.nan, "b": -5, "c": -6})
    arms = create_study(NO_SPACES, [source]).settings.prior.arms
    assert arms[0].log_rank > arms[2].log_rank > arms[1].log_rank
    assert arms[0].log_cost is None


def test_empty_source_gives_a_cold_start():
    def list_arms(sources):
        study = create_study(NO_SPACES, sources, budget=20)
        return [result.arm for result in run_study(study, lambda arm, _: (ord(arm), 1.0))]

    assert list_arms([create_study(NO_SPACES)]) == list_arms([])


def test_source_that_shares_no_arm_is_rejected_by_name():
    with pytest.raises(InvalidArgument, match=r"^prior: study '1' shares no arm.* 'z'"):
        create_study(NO_SPACES, [run_constant_source({"a": 1}), run_constant_source({"z": 1})])


def test_costs_are_relative_within_each_source():
    sources = [
        run_source(NO_SPACES, lambda arm, _, unit=unit: (1, unit * {"a": 1, "b": 10}.get(arm, 100)))
        for unit in (0.001, 1000)
    ]
    arms = create_study(NO_SPACES, sources, max_cost=1).settings.prior.arms
    assert [math.exp(arm.log_cost) for arm in arms.values()] == pytest.approx([0.1, 1, 10])


def test_search_starts_with_the_best_configurations_and_one_control():
    sources = [run_peak_source(peak) for peak in (0.8, 0.9, 0.7)]
    first, *others = map(get_best_value, sources)
    assert list_first_values(sources, peak=0.85, budget=4) == [first, 0.5, *others]


def test_configurations_are_abandoned_if_the_control_is_better():
    sources = [run_peak_source(peak) for peak in (0.8, 0.9, 0.7)]
    first, *others = map(get_best_value, sources)
    values = list_first_values(sources, peak=0.2, budget=12)
    assert values[:2] == [first, 0.5]
    assert not set(others) & set(values)


def test_centre_is_not_repeated_if_it_is_the_best_of_the_prior():
    values = list_first_values([run_peak_source(0.5)], peak=0.5, budget=6)
    assert values[0] == 0.5
    assert len(set(values)) == 6


def test_configuration_is_adapted_to_another_space():
    source = run_peak_source(0.8, {"x": UNIT, "removed": UNIT, "moved": UNIT})
    space = {"x": UNIT, "added": UNIT, "moved": {"type": "float", "low": 5, "high": 6}}
    prior = create_study({"a": space}, [source]).settings.prior
    [params] = map(json.loads, prior.get_configurations(0))
    assert params.keys() == space.keys()
    assert params["x"] == get_best_value(source)
    assert 5 <= params["moved"] <= 6
    for other_space in {}, {"y": UNIT}:
        assert not create_study({"a": other_space}, [source]).settings.prior.get_configurations(0)


def test_size_is_bounded(monkeypatch):
    sources = [run_peak_source(index / 12, sampler="random", seed=index) for index in range(12)]
    spaces = {"a": {"x": UNIT}}
    assert len(create_study(spaces, sources).settings.prior.get_configurations(0)) == 8
    monkeypatch.setattr(prior_sources, "MAX_CONFIGURATION_BYTES", 60)
    assert len(create_study(spaces, sources).settings.prior.get_configurations(0)) == 2
