"""Tests of the simulation measures against closed-form results."""

import math

import pytest
from scipy import special, stats

from qomax_server.errors import InvalidArgument
from qomax_server.lab import PAPER_PROBLEMS, Constant, Mixture, Problem, simulate
from qomax_server.lab.experiment import Experiment
from qomax_server.lab.tails import TailTable
from qomax_server.policies import FAILED_SCORE, POLICIES
from qomax_server.policies.base import BasePolicy
from qomax_server.policies.registry import RegistryEntry

HARMONIC_1000 = sum(1 / n for n in range(1, 1001))


def simulate_one(arms, policy, horizon, runs, **options):
    [result] = simulate([Problem("test", arms)], [policy], [horizon], runs, jobs=1, **options)
    return result


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (stats.expon(scale=2), 2 * HARMONIC_1000),
        (stats.uniform(-2, 1), -2 + 1000 / 1001),
        (stats.norm(), 3.241436),
        (stats.pareto(1.1), 1000 * special.beta(1000, 1 - 1 / 1.1)),
        (stats.bernoulli(0.001), 1 - 0.999**1000),
        (Mixture([(0.999, Constant(FAILED_SCORE)), (0.001, Constant(5))]), 5 - 15 * 0.999**1000),
        (stats.cauchy(), math.inf),
    ],
)
def test_expected_maximum_of_1000_pulls(distribution, expected):
    assert TailTable(distribution).compute_expected_maximum(1000, -10) == pytest.approx(
        expected, rel=0.005
    )


def test_best_arms_match_paper():
    results = simulate(list(PAPER_PROBLEMS), ["round-robin"], [1000], 1)
    assert [result.best_arm for result in results] == ["4", "7", "6", "15", "2", "3", "1", "1"]


def test_best_arm_depends_on_horizon():
    arms = {"constant": Constant(5), "exponential": stats.expon()}
    assert simulate_one(arms, "round-robin", 10, 1).best_arm == "constant"
    assert simulate_one(arms, "round-robin", 1000, 1).best_arm == "exponential"


def test_round_robin_measures_match_closed_form():
    arms = {"light": stats.expon(), "heavy": stats.expon(scale=2)}
    result = simulate_one(arms, "round-robin", 100, 3000)
    assert (result.best_arm, result.best_arm_share, result.best_arm_share_se) == ("heavy", 0.5, 0)
    # The heavy arm reaches 2 ln 100 once in 100 pulls, and the light one once in 100².
    assert result.lost_hits == pytest.approx(1 - 50 / 100 - 50 / 100**2, abs=1e-3)

    expected = 2 * sum(1 / n for n in range(1, 101))
    order = arms["heavy"].cdf(expected) ** 100
    quantile = next(
        hundredths / 100
        for hundredths in range(800, 1200)
        if (arms["heavy"].cdf(hundredths / 100) * arms["light"].cdf(hundredths / 100)) ** 50
        >= order
    )
    assert 0.003 < result.proxy_regret_se < 0.008
    assert result.proxy_regret == pytest.approx(1 - quantile / expected, abs=0.015)


def test_standard_error_matches_deviation_between_seeds():
    results = [simulate(["paper-1"], ["max-ucb"], [50], 25, seed=seed)[0] for seed in range(40)]
    standard_deviation = stats.tstd([result.best_arm_share for result in results])
    standard_error = stats.tmean([result.best_arm_share_se for result in results])
    assert standard_error == pytest.approx(standard_deviation, rel=0.3)


def test_upper_bound_of_rewards_counts_as_hit():
    arms = {"often": stats.bernoulli(0.02), "seldom": stats.bernoulli(0.01)}
    assert simulate_one(arms, "round-robin", 100, 2).lost_hits == pytest.approx(0.25, abs=0.005)


@pytest.mark.parametrize("arm", [stats.pareto(0.8), Constant(0), Constant(FAILED_SCORE)])
def test_undefined_proxy_regret_is_none(arm):
    result = simulate_one({"only": arm}, "qomax-sda", 100, 3)
    assert (result.best_arm_share, result.lost_hits, result.proxy_regret) == (1, 0, None)


def test_results_are_independent_of_process_count():
    def simulate_with(seed, jobs):
        policies = ["qomax-sda", "max-median"]
        return simulate(["paper-6"], policies, [20_000], 30, seed=seed, jobs=jobs)

    assert (
        simulate_with(seed=1, jobs=1)
        == simulate_with(seed=1, jobs=2)
        != simulate_with(seed=2, jobs=1)
    )


def test_result_is_independent_of_other_experiments():
    results = simulate(["paper-5", "paper-1"], ["max-ucb", "qomax-sda:q=0.9"], [50, 300], 10)
    assert results[-1:] == simulate(["paper-1"], ["qomax-sda:q=0.9"], [300], 10)
    assert results[-1].lost_hits != simulate(["paper-1"], ["qomax-sda"], [300], 10)[0].lost_hits


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("workers", [1, 16, 5000])
def test_run_uses_exactly_its_budget(policy, workers):
    arms = list(PAPER_PROBLEMS["paper-6"].arms.values())
    assert (
        sum(
            Experiment(arms, policy, horizon=1500, worker_count=workers)
            .run_trial_sequence(0)
            .pull_counts
        )
        == 1500
    )


def test_concurrent_pulls_finish_out_of_order(monkeypatch):
    class SpyPolicy(BasePolicy):
        def select_arms(self, limit):
            return [(sum(self.pull_counts), 1)]

        def _observe(self, arm, rewards, seconds):
            observations.append((arm, sum(self.pending_counts) + len(rewards)))

    observations = []
    monkeypatch.setattr(
        "qomax_server.policies.registry.POLICIES", {"spy": RegistryEntry(SpyPolicy)}
    )
    Experiment([Constant(1)] * 50, "spy", horizon=50, worker_count=8).run_trial_sequence(0)
    arms, pending_counts = map(list, zip(*observations, strict=True))
    assert arms != sorted(arms) == list(range(50))
    assert pending_counts == [8] * 43 + [7, 6, 5, 4, 3, 2, 1]


def test_arm_rewards_are_independent_of_worker_count():
    arms = list(PAPER_PROBLEMS["paper-1"].arms.values())
    sequential = Experiment(arms, "round-robin", horizon=500)
    parallel = Experiment(arms, "round-robin", horizon=500, worker_count=32)
    assert sequential.run_trial_sequence(3) == parallel.run_trial_sequence(3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"problems": ["paper-9"]}, "paper-1, paper-2"),
        ({"problems": ["absent.toml"]}, "absent.toml: No such file"),
        ({"problems": [Problem("empty", {})]}, "arms: 0"),
        ({"policies": ["round-robin", "best"]}, "'best' is unknown"),
        ({"policies": ["qomax-sda:q"]}, "q"),
        ({"policies": ["qomax-sda:q=2"]}, "<= 1"),
        ({"horizons": [0]}, "horizon"),
        ({"horizons": [10**8]}, "horizon"),
        ({"runs": 0}, "runs"),
        ({"runs": 10**7}, "runs"),
        ({"workers": 0}, "workers"),
        ({"seed": -1}, "seed"),
        ({"jobs": 0}, "jobs"),
    ],
)
def test_invalid_argument_is_rejected_before_simulation(overrides, message):
    slow_arguments = {
        "problems": ["paper-1"],
        "policies": ["max-ucb"],
        "horizons": [10**7],
        "runs": 10**6,
    }
    with pytest.raises(InvalidArgument, match=message):
        simulate(**slow_arguments | overrides)


def simulate_timed_problem(policy, horizon, runs=2, **options):
    """The slow arm reaches 1 five times as often per pull, so half as often per second."""
    arms = {"fast": stats.bernoulli(0.01), "slow": stats.bernoulli(0.05)}
    problem = Problem("timed", arms, seconds={"slow": 1, "fast": 0.1})
    [result] = simulate([problem], [policy], [horizon], runs, jobs=1, **options)
    return result


@pytest.mark.parametrize("workers", [1, 16])
def test_timed_measures_are_per_second(workers):
    result = simulate_timed_problem("round-robin", 22, workers=workers)
    assert (result.timed, result.best_arm) == (True, "fast")
    assert result.best_arm_share == pytest.approx(2 / 22)
    assert result.lost_hits == pytest.approx(1 - 20 * (0.01 + 0.05) / (220 * 0.01), abs=0.005)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("workers", [1, 16])
def test_timed_run_ends_at_first_pull_that_exceeds_horizon(policy, workers):
    experiment = Experiment(
        [stats.expon(), stats.expon()],
        policy,
        horizon=500,
        worker_count=workers,
        pull_seconds=[0.25, 7],
    )
    fast_count, slow_count = experiment.run_trial_sequence(0).pull_counts
    assert 500 - 7 < 0.25 * fast_count + 7 * slow_count <= 500


@pytest.mark.parametrize("seconds", [101, 1e-6])
def test_horizon_incompatible_with_durations_is_rejected(seconds):
    with pytest.raises(InvalidArgument, match="horizon: 100 must allow"):
        Experiment([Constant(1)], "round-robin", horizon=100, pull_seconds=[seconds])
