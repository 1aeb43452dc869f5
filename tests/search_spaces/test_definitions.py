"""Declaring, joining and changing search spaces."""

import math

import numpy as np
import pytest

import qomax
from qomax import Categorical, Float, Int
from tests.search_spaces.spaces import ARMS, SQUARE, compute_distance

KERNEL = Categorical(["rbf", "poly"])


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"x": Float(2, 1)}, r"low 2\.0 is above high 1\.0"),
        ({"x": Int(9, 3)}, "low 9 is above high 3"),
        ({"x": Float(-1, 1, log=True)}, r"low -1\.0 must be above 0"),
        ({"x": Int(0, 9, log=True)}, "low 0 must be above 0"),
        ({"x": Float(0, math.inf)}, "high inf"),
        ({"x": Float(math.nan, 1)}, "low nan"),
        ({"x": Float(0, 1, step=0)}, r"step 0\.0"),
        ({"x": Float("0", 1)}, "low: cannot be '0'"),
        ({"x": Float(None, 1)}, "low: must be a number, not None"),
        ({"x": Int(0.5, 3)}, r"low: cannot be 0\.5"),
        ({"x": Categorical([])}, r"choices \[\] is empty"),
        ({"x": Categorical("abc")}, "choices: must be a list, not 'abc'"),
        ({"x": Categorical([1, 1])}, "choice 1 appears more than once"),
        ({"x": Categorical([math.nan])}, "choice nan"),
        ({"x": Categorical([2**64])}, "18446744073709551616"),
        ({"x": Categorical([len])}, "builtin_function_or_method"),
        ({"x": Categorical(range(2049))}, "2,049 choices"),
        ({"x": Int(0, 1, when={"kernal": ["rbf"]}), "kernel": KERNEL}, "unknown 'kernal'"),
        ({"x": Int(0, 1, when={"kernel": ["linear"]}), "kernel": KERNEL}, "'linear'"),
        ({"x": Int(0, 1, when={"y": [1]}), "y": Int(0, 1)}, "'y', which is not categorical"),
        ({"x": Categorical([1], when={"y": [1]}), "y": Categorical([1], when={"x": [1]})}, "cycle"),
    ],
)
def test_invalid_space_names_the_arm_parameter_and_value(client, study_name, space, message):
    pattern = f"arm 'model', parameter 'x': .*{message}"
    with pytest.raises(qomax.InvalidArgument, match=pattern):
        client.create_study(study_name, {"model": space})
    with pytest.raises(qomax.NotFound):
        client.get_study(study_name)

    study = client.create_study(study_name, {"model": {"x": Float(0, 1)}})
    status = study.status()
    with pytest.raises(qomax.InvalidArgument, match=pattern):
        study.update_search_space("model", space)
    assert study.status() == status


def test_nested_parameter_is_rejected(client, study_name):
    with pytest.raises(qomax.InvalidArgument, match=r"'model'.*Float.* directly in an arm's dict"):
        client.create_study(study_name, {"model": {"optimizer": {"rate": Float(0, 1)}}})


def test_unknown_sampler_is_rejected(client, study_name):
    with pytest.raises(qomax.InvalidArgument, match=r"sampler: 'tpe'.*gaussian-process, random"):
        client.create_study(study_name, SQUARE, sampler="tpe")


def test_status_returns_the_space_and_the_constants(client, study_name):
    arm = client.create_study(study_name, ARMS).status().arms["svm"]
    assert arm.params == {"max_iter": 5000}
    assert arm.space | arm.params == ARMS["svm"]


def test_values_have_plain_types_and_inactive_parameters_are_absent(client, study_name):
    choices = [None, True, 1, 1.0, "é", [64, 64], {"name": "adam"}]
    space = {
        "kernel": KERNEL,
        "degree": Int(np.int64(2), 1e1, step=4, when={"kernel": "poly"}),
        "dropout": Float(0, 0.3, step=0.1),
        "width": Categorical(np.array([16, 32])),
        "option": Categorical(choices),
    }
    trials = client.create_study(study_name, {"model": space}).next_arms(200)

    def list_values(name):
        return sorted({repr(trial.params[name]) for trial in trials if name in trial.params})

    assert list_values("degree") == ["10", "2", "6"]
    assert list_values("dropout") == ["0.0", "0.1", "0.2", "0.3"]
    assert list_values("width") == ["16", "32"]
    assert list_values("option") == sorted(map(repr, choices))
    assert all(("degree" in t.params) == (t.params["kernel"] == "poly") for t in trials)


def test_space_with_200_parameters_and_1000_choices(client, study_name):
    space = {f"x{index}": Float(0, 1) for index in range(199)} | {"c": Categorical(range(1000))}
    study = client.create_study(study_name, {"model": space})
    study.optimize(lambda trial: trial.params["x0"], n_trials=15)
    assert [list(record.params) for record in study.history()] == [list(space)] * 15
    trials = study.next_arms(10_000)
    assert 50 < len(trials) < 100  # The parameters of one call are limited to 512 KiB.


def test_join_ignores_order_and_reports_a_different_parameter(client, study_name):
    client.create_study(study_name, ARMS)
    svm = dict(reversed(ARMS["svm"].items())) | {"kernel": Categorical(["poly", "rbf"])}
    client.create_study(study_name, ARMS | {"svm": svm})
    for overrides, message in [
        ({"C": Float(1e-3, 1e3)}, "its 'svm' has the parameter 'C' = Float.*log=True"),
        ({"tol": Float(0, 1)}, "its 'svm' has no parameter 'tol'"),
        ({"max_iter": 1}, "its 'svm' has the params"),
    ]:
        with pytest.raises(qomax.Conflict, match=message):
            client.create_study(study_name, ARMS | {"svm": svm | overrides})
    with pytest.raises(qomax.Conflict, match="sampler: it has gaussian-process, not random"):
        client.create_study(study_name, ARMS, sampler="random")


def test_updated_space_applies_at_once_and_keeps_earlier_results(client, study_name):
    study = client.create_study(study_name, SQUARE, direction="minimize", seed=1)
    study.enqueue_trial("square", {"x": 5})
    study.optimize(compute_distance, n_trials=60)
    history = list(study.history())
    space = {"x": Float(-5, 4), "y": Float(-5, 5)}
    study.update_search_space("square", space)

    # The original script still joins, although its enqueued value is now out of range.
    client.create_study(study_name, SQUARE, direction="minimize").enqueue_trial("square", {"x": 5})
    client.create_study(study_name, {"square": space}, direction="minimize")
    assert list(study.history()) == history
    assert study.status().arms["square"].space == space
    trials = study.next_arms(4)
    assert all(trial.params["x"] <= 4 for trial in trials)
    # Four uniform samples are this close with a probability of under 1%.
    assert min(map(compute_distance, trials)) < 0.25


def test_update_keeps_constants_and_the_params_of_earlier_trials(client, study_name):
    study = client.create_study(study_name, {"model": {"depth": 3, "epochs": 10}})
    study.next_arm().report(1)
    study.update_search_space("model", {"depth": Int(7, 7), "verbose": True})
    study.next_arm().report(2)
    study.update_search_space("model", {"depth": 9})
    study.next_arm().report(3)
    assert [record.params for record in study.history()] == [
        {"depth": 3, "epochs": 10},
        {"depth": 7, "epochs": 10, "verbose": True},
        {"depth": 9, "epochs": 10, "verbose": True},
    ]


def test_added_arm_can_have_a_space(client, study_name):
    study = client.create_study(study_name, ["plain"])
    study.update(add_arms=SQUARE, pause_arms=["plain"])
    study.add_arms(SQUARE)
    assert study.next_arm().params.keys() == {"x", "y"}
    with pytest.raises(qomax.Conflict, match="parameter 'y'"):
        study.add_arms({"square": {"x": Float(-5, 5)}})
