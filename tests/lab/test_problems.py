"""Tests of the TOML problem parser."""

import numpy as np
import pytest

from qomax_server.errors import InvalidArgument
from qomax_server.lab import Constant, read_problem
from qomax_server.policies import FAILED_SCORE

SOLVERS_TOML = """
[arms.steady]
reward = 3

[arms.dice]
distribution = "randint"
low = 1
high = 7.0

[arms.flaky]
mixture = [
  { weight = 0.25, reward = "failed" },
  { weight = 0.75, distribution = "uniform", loc = 10, scale = 2 },
]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_parses_each_distribution_type(tmp_path, encoding):
    (path := tmp_path / "solvers.toml").write_text(SOLVERS_TOML, encoding, newline="\r\n")
    problem = read_problem(path)
    assert (problem.name, problem.arms["steady"]) == ("solvers", Constant(3))
    rng = np.random.default_rng(0)
    assert set(problem.arms["dice"].rvs(size=200, random_state=rng)) == {1, 2, 3, 4, 5, 6}
    rewards = problem.arms["flaky"].rvs(size=4000, random_state=rng)
    assert np.mean(rewards == FAILED_SCORE) == pytest.approx(0.25, abs=0.02)
    assert rewards[rewards > FAILED_SCORE].mean() == pytest.approx(11, abs=0.05)


def test_parses_pull_durations(tmp_path):
    text = "arms.a = { reward = 1, seconds = 0.1 }\narms.b = { reward = 2, seconds = 60 }"
    (path := tmp_path / "timed.toml").write_text(text)
    assert read_problem(path).seconds == {"a": 0.1, "b": 60}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"\[arms.NAME\]"),
        ("[arms.a]\nreward = 1,5", "line 2"),
        ("title = 'x'\n[arms.a]\nreward = 1", "unknown key 'title'"),
        ("arms.a = 3", "arms.a: give distribution"),
        ("arms.a.reward = '3'", "arms.a.reward: give a finite number, without quotes"),
        ("arms.a.reward = nan", "finite number"),
        ("arms.a = { reward = 1, scale = 2 }", "unknown key 'scale'"),
        ("arms.a.distribution = 'normal'", "no distribution 'normal'"),
        ("arms.a.distribution = 'ttest_ind'", "no distribution 'ttest_ind'"),
        ("arms.a.distribution = 'pareto'", "pareto takes b, optionally loc and scale"),
        ("arms.a = { distribution = 'norm', mean = 1 }", "got mean"),
        ("arms.a = { distribution = 'norm', scale = -1 }", "outside the range"),
        ("arms.a = { distribution = 'pareto', b = 0.01 }", "overflow"),
        ("arms.a = { distribution = 'zipf', a = 6 }", "extreme quantiles of zipf"),
        ("arms.a = { distribution = 'norm', scale = -99999999999999999999 }", "outside the range"),
        ("arms.a.mixture = [{ reward = 1 }]", "part 1: give it a weight"),
        ("arms.a.mixture = [{ weight = 0.9, reward = 1 }]", "sum to 0.9"),
        ("arms.a = { reward = 1, seconds = 0 }", "arm 'a' seconds above 0"),
        ("arms.a = { reward = 1, seconds = '1s' }", "arms.a.seconds: give a finite number"),
        ("arms.a = { reward = 1, seconds = 2 }\narms.b.reward = 1", "for none; check arm 'b'"),
        ("arms.é.reward = 1", "UTF-8"),
        pytest.param("".join(f"arms.{n}.x = 1\n" for n in range(1001)), "1,000", id="many arms"),
        pytest.param("#" * 2**20 + "\n", "limit of 1 MiB", id="large"),
    ],
)
def test_invalid_problem_error_names_cause(tmp_path, text, message):
    (path := tmp_path / "bad.toml").write_text(text, "cp1252")
    with pytest.raises(InvalidArgument, match=message):
        read_problem(path)
