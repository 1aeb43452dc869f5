"""Outages of the study, an arm and a host, for each default policy and 1 or 32 workers."""

from statistics import fmean

import pytest

from tests.outages.simulation import BEST_ARM, Simulation

pytestmark = [
    pytest.mark.parametrize("kind", ["qomax-sda", "tail-rank", "spaces"]),
    pytest.mark.parametrize("worker_count", [1, 32]),
]

BUDGET = 240


@pytest.fixture
def hosts(worker_count):
    return [f"node-{index % 4}" for index in range(worker_count)]


@pytest.fixture
def create_simulations(kind):
    seeds = range(8 if kind == "spaces" else 10)
    return lambda budget=BUDGET: [Simulation(kind, budget, seed) for seed in seeds]


def compute_mean_share(simulations, start=0):
    return fmean(simulation.compute_best_arm_share(start) for simulation in simulations)


def create_outage_rule(seconds, after_reward_count, arm=None):
    """Return a rule that fails `arm`, or every arm, for `seconds` after that many rewards."""
    start_times = []

    def should_fail(attempt):
        if attempt.reward_count >= after_reward_count and not start_times:
            start_times.append(attempt.time)
        is_active = start_times and attempt.time < start_times[0] + seconds
        return is_active and arm in (None, attempt.arm)

    return should_fail


def test_typo_and_early_outage_do_not_change_the_best_arm_share(create_simulations, hosts):
    clean_share = compute_mean_share(s.run_workers(hosts) for s in create_simulations())
    after_typo = create_simulations()
    for simulation in after_typo:
        simulation.run_workers(hosts, lambda attempt: True, seconds=5)
        assert (simulation.is_finished, simulation.summary.budget_used) == (False, 0)
        assert len(simulation.failures) < 200
        simulation.run_workers(hosts)
    after_outage = [s.run_workers(hosts, create_outage_rule(3, 10)) for s in create_simulations()]
    for simulations in (after_typo, after_outage):
        assert compute_mean_share(simulations) == pytest.approx(clean_share, abs=0.05)
        assert min(simulation.reward_count for simulation in simulations) >= 0.95 * BUDGET


def test_failing_leader_gets_only_probes(create_simulations, hosts):
    for simulation in create_simulations(400):
        simulation.run_workers(hosts, create_outage_rule(1e6, 200, BEST_ARM))
        [outage] = simulation.summary.outage_state.outages
        assert (outage.arm, simulation.reward_count) == (BEST_ARM, 400)
        assert outage.probe_count <= 13
        assert len(simulation.failures) <= 20 + len(hosts) + outage.probe_count


def test_leader_regains_its_share_after_recovery(create_simulations, hosts, kind):
    budget = 700 if kind == "spaces" else 2000
    seconds = 2 / len(hosts)  # About 100 trials.
    clean_simulations = [s.run_workers(hosts) for s in create_simulations(budget)]
    simulations = [
        simulation.run_workers(hosts, create_outage_rule(seconds, 200, BEST_ARM))
        for simulation in create_simulations(budget)
    ]
    assert all(s.failures and not s.summary.outage_state.outages for s in simulations)
    start = budget * 2 // 3
    clean_share = compute_mean_share(clean_simulations, start)
    assert compute_mean_share(simulations, start) > clean_share - 0.05


def test_broken_host_uses_almost_no_budget(create_simulations, hosts):
    for simulation in create_simulations():
        simulation.run_workers(["broken", *hosts], lambda attempt: attempt.host == "broken")
        assert simulation.reward_count > 0.95 * BUDGET
        assert simulation.outages_by_host["broken"].host == "broken"


def test_arm_that_always_fails_does_not_stop_the_study(create_simulations, hosts):
    for simulation in create_simulations():
        simulation.run_workers(hosts, lambda attempt: attempt.arm == 0)
        assert simulation.is_finished
        assert len(simulation.failures) < 0.25 * BUDGET


def test_unreliable_arm_with_the_best_rewards_keeps_its_share(create_simulations, hosts):
    def should_fail(attempt):
        return attempt.arm == BEST_ARM and attempt.generator.random() < 0.7

    shares = []
    for are_failures_expected in (False, True):  # Expected failures bypass outage detection.
        simulations = create_simulations(500)
        for simulation in simulations:
            simulation.are_failures_expected = are_failures_expected
            assert simulation.run_workers(hosts, should_fail).is_finished
        shares.append(compute_mean_share(simulations))
    assert shares[0] > shares[1] - 0.03
