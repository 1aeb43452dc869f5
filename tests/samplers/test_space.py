"""Search spaces: validation, projection, sampling, enumeration and fingerprints."""

import math
import subprocess
import sys
from collections import Counter
from itertools import islice

import msgspec
import pytest

from qomax_server.errors import InvalidArgument
from qomax_server.samplers.parameters import MAX_CHOICE_COUNT
from qomax_server.samplers.space import (
    MAX_PARAMETER_COUNT,
    Categorical,
    Float,
    Int,
    Parameter,
    SearchSpace,
)

CONDITIONAL_PARAMETERS = {
    "depth": Int(1, 3, when={"mode": ["deep"], "scaled": [True]}),
    "mode": Categorical(["flat", "deep"], when={"kernel": ["poly"]}),
    "kernel": Categorical(["rbf", "poly", "linear"]),
    "scaled": Categorical([False, True]),
    "rate": Float(0.1, 0.3, step=0.1, when={"kernel": ["rbf"]}),
}
CONDITIONAL_SPACE = SearchSpace(CONDITIONAL_PARAMETERS)


def test_study_file_tables_convert_to_parameters():
    tables = {
        "rate": {"type": "float", "low": 1, "high": 10, "log": True},
        "kind": {"type": "categorical", "choices": ["a", [1, 2]]},
        "depth": {"type": "int", "low": 1, "high": 9, "step": 2, "when": {"kind": ["a"]}},
    }
    assert msgspec.convert(tables, dict[str, Parameter]) == {
        "rate": Float(1, 10, log=True),
        "kind": Categorical(["a", [1, 2]]),
        "depth": Int(1, 9, step=2, when={"kind": ["a"]}),
    }


@pytest.mark.parametrize(
    ("parameter", "expected_text"),
    [
        (Float(2, 1), "low 2 is above high 1"),
        (Float(0, math.inf), "inf"),
        (Float(math.nan, 1), "nan"),
        (Float(0, 1, log=True), "low 0"),
        (Float(0, 1, step=-0.5), "-0.5"),
        (Float(0, 1, step=1e-30), "1e-30"),
        (Int(0, 5, step=0), "step 0"),
        (Int(0, 2**64), str(2**64)),
        (Int(0, 2.5), "2.5"),
        (Categorical([]), "empty"),
        (Categorical(["a", "a"]), "'a' appears"),
        (Categorical([{"a": 1, "b": 2}, {"b": 2, "a": 1}]), "more than once"),
        (Categorical([math.nan]), "nan"),
        (Categorical(list(range(MAX_CHOICE_COUNT + 1))), "2,049"),
        (Int(0, 1, when={"missing": [1]}), "'missing'"),
        (Int(0, 1, when={"kernel": ["cubic"]}), "'cubic'"),
        (Int(0, 1, when={"kernel": []}), "'kernel'"),
        (Int(0, 1, when={"scaled": [1]}), "value 1"),
        (Int(0, 1, when={"rate": [0.1]}), "not categorical"),
        (Int(0, 1, when={"kernel": ["rbf"], "mode": ["deep"]}), "never active"),
        (Categorical([1], when={"bad": [1]}), "cycle"),
    ],
)
def test_invalid_parameter_is_rejected_with_name_and_value(parameter, expected_text):
    with pytest.raises(InvalidArgument, match="parameter 'bad'") as error:
        SearchSpace({**CONDITIONAL_PARAMETERS, "bad": parameter})
    assert expected_text in str(error.value)


def test_parameter_count_is_limited():
    with pytest.raises(InvalidArgument, match="257 parameters"):
        SearchSpace({f"x{index}": Int(0, 1) for index in range(MAX_PARAMETER_COUNT + 1)})


@pytest.mark.parametrize(
    "parameter",
    [
        Float(1e-300, 1e300, log=True),
        Float(-1e308, 1e308),
        Float(-1e308, 1e308, step=1e307),
        Float(0.5, 0.5),
        Float(0.01, 10, log=True, step=0.01),
        Int(-(2**63), 2**63 - 1),
        Int(1, 2**63 - 1, log=True),
        Int(2**62, 2**62 + 3),
        Int(0, 10, step=3),
    ],
)
def test_samples_are_valid_and_varied(parameter):
    space = SearchSpace({"x": parameter})
    samples = [space.sample(seed) for seed in range(100)]
    assert all(space.project(params) == params for params in samples)
    assert all(parameter.low <= params["x"] <= parameter.high for params in samples)
    assert len({params["x"] for params in samples}) >= min(space.size, 15)


def test_stepped_floats_have_short_decimal_forms():
    space = SearchSpace({"x": Float(0, 0.75, step=0.1)})
    values = [params["x"] for params in space.iterate_configurations()]
    assert values == [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]
    assert space.project({"x": 0.1 + 0.2}) == {"x": 0.3}
    assert not space.contains({"x": 0.25})


def test_integer_bounds_are_as_likely_as_inner_values():
    space = SearchSpace({"x": Int(1, 4)})
    counts = Counter(space.sample(seed)["x"] for seed in range(4000))
    assert all(900 < counts[value] < 1100 for value in range(1, 5))


def test_equal_choices_of_different_types_are_distinct():
    space = SearchSpace({"x": Categorical([True, 1, 1.0, "1", [1], {"a": 1}, None])})
    configurations = list(space.iterate_configurations())
    assert len({space.get_fingerprint(params) for params in configurations}) == 7
    assert all(repr(space.project(params)) == repr(params) for params in configurations)


def test_enumeration_and_sampling_agree_under_conditions():
    configurations = list(CONDITIONAL_SPACE.iterate_configurations())
    enumerated = {CONDITIONAL_SPACE.get_fingerprint(params) for params in configurations}
    samples = map(CONDITIONAL_SPACE.sample, range(1000))
    assert CONDITIONAL_SPACE.size == len(configurations) == len(enumerated) == 14
    assert {CONDITIONAL_SPACE.get_fingerprint(params) for params in samples} == enumerated
    assert list(CONDITIONAL_SPACE.iterate_configurations(9)) == configurations[9:]


def test_large_conditional_space_is_counted_and_enumerated_lazily():
    parameters = {}
    for index in range(100):
        parameters[f"a{index}"] = Categorical([False, True])
        parameters[f"b{index}"] = Int(1, 9, when={f"a{index}": [True]})
    space = SearchSpace(parameters)
    assert space.size == 10**100
    assert all(map(space.contains, islice(space.iterate_configurations(10**99), 3)))
    assert SearchSpace({"x": Float(0, 1)}).size == math.inf


def test_declaration_order_does_not_affect_samples():
    reordered = SearchSpace(dict(reversed(CONDITIONAL_PARAMETERS.items())))
    assert all(reordered.sample(seed) == CONDITIONAL_SPACE.sample(seed) for seed in range(50))


def test_fixed_conditional_value_activates_its_ancestors():
    expected = {"kernel": "poly", "mode": "deep", "scaled": True, "depth": 2}
    assert all(CONDITIONAL_SPACE.sample(seed, {"depth": 2}) == expected for seed in range(20))


@pytest.mark.parametrize(
    ("params", "pattern"),
    [
        ({"depth": 7}, "'depth': value 7"),
        ({"depth": True}, "'depth': value True"),
        ({"kernel": "cubic"}, "'kernel': value 'cubic'"),
        ({"unknown": 5}, "'unknown': has value 5"),
        ({"kernel": "rbf", "depth": 2}, "'depth': has value 2"),
        ({"rate": 0.1, "mode": "flat"}, "cannot hold"),
    ],
)
def test_invalid_partial_params_are_rejected(params, pattern):
    with pytest.raises(InvalidArgument, match=pattern):
        CONDITIONAL_SPACE.validate_partial(params)


def test_projection_drops_extra_keys_and_converts_numbers():
    row = {"kernel": "poly", "mode": "deep", "scaled": True, "depth": 3.0, "rate": 9, "other": 1}
    projected = CONDITIONAL_SPACE.project(row)
    assert projected == {"kernel": "poly", "mode": "deep", "scaled": True, "depth": 3}
    assert type(projected["depth"]) is int
    assert CONDITIONAL_SPACE.project({**row, "depth": 2.5}) is None
    assert CONDITIONAL_SPACE.project({"kernel": "rbf", "scaled": True}) is None


def test_fingerprint_is_stable_and_absent_for_inner_floats():
    space = SearchSpace({"x": Float(0, 1), "n": Int(1, 5)})
    wider_space = SearchSpace({"x": Float(0, 2), "n": Int(0, 9)})
    assert space.get_fingerprint({"x": 0.5, "n": 2}) is None
    assert space.get_fingerprint({"x": 0.0, "n": 2}) == -6440205656344789164
    assert wider_space.get_fingerprint({"n": 2, "x": 0.0}) == -6440205656344789164


def test_event_loop_modules_do_not_import_numpy():
    script = (
        "import sys; from qomax_server.samplers import observations, proposals, schedule, space; "
        "sys.exit('numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
