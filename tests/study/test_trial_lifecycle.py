"""The state transitions of trials, with no server."""

import copy
import math

import pytest
from msgspec import msgpack

from qomax_server.errors import Conflict, InvalidArgument, NotFound
from qomax_server.study import limits
from qomax_server.study.arm import Arm
from qomax_server.study.leases import RenewLeases
from qomax_server.study.requests import TrialResult
from qomax_server.study.trial import generate_trial_seeds
from qomax_server.study.updates import UpdateStudy
from tests.study.harness import StudyHarness, create_spec


def test_open_trials_reserve_budget_and_results_use_it():
    harness = StudyHarness(budget=3)
    first, second, third = harness.request_trials(5).trials
    assert (harness.request_trials().trials, harness.request_trials().is_finished) == ([], False)
    harness.release_trial(first)
    fourth = harness.request_trial()
    for trial, reward in ((second, 0.0), (third, math.nan), (fourth, -math.inf)):
        assert not harness.request_trials().is_finished
        harness.report_reward(trial, reward)
    assert harness.request_trials().is_finished
    assert [trial.state for trial in (first, second, third)] == ["released", "completed", "failed"]
    assert fourth.reason == "the reward was -inf"
    assert (sum(harness.policy.pull_counts), sum(harness.policy.pending_counts)) == (3, 2)
    assert len(harness.summary.outage_state.held_failures) == 2


@pytest.mark.parametrize(("direction", "sign"), [("maximize", 1), ("minimize", -1)])
def test_the_target_finishes_a_study_in_either_direction(direction, sign):
    harness = StudyHarness("a", direction=direction, target=5 * sign)
    for reward in (3, 1, 4, 4, 5):
        harness.report_reward(harness.request_trial(), reward * sign)
    assert harness.request_trials().is_finished
    events = [event for event in harness.commit_events() if event[0] != "leader"]
    assert events == [
        ("best", 3 * sign),
        ("best", 4 * sign),
        ("best", 5 * sign),
        ("finished", None),
    ]


@pytest.mark.parametrize(
    "end_lease", [lambda harness, trial: harness.advance_clock(10), StudyHarness.release_trial]
)
def test_a_late_result_counts_even_past_the_budget(end_lease):
    harness = StudyHarness(budget=1)
    slow = harness.request_trial()
    end_lease(harness, slow)
    harness.report_reward(harness.request_trial(), 1)
    harness.report_reward(slow, 2)
    assert (
        harness.summary.budget_used,
        harness.summary.open_trial_count,
        harness.summary.best_trial_id,
    ) == (2, 0, slow.id)
    assert (sum(harness.policy.pull_counts), sum(harness.policy.pending_counts)) == (2, 0)


def test_duplicate_result_is_ignored_and_different_result_conflicts():
    harness = StudyHarness()
    trial = harness.request_trial(request_id="once")
    harness.report_reward(trial, 0.0)
    previous_state = copy.deepcopy(harness.study)
    assert harness.request_trial(request_id="once") is trial
    harness.report_reward(trial, 0.0)
    harness.release_trial(trial)
    for other in (1.0, math.nan):
        with pytest.raises(Conflict, match=r"completed with 0\.0"):
            harness.report_reward(trial, other)
    assert harness.summary == previous_state.summary
    assert msgpack.encode(harness.policy) == msgpack.encode(previous_state.policy_state.policy)


def test_bulk_report_is_atomic():
    harness = StudyHarness()
    trial = harness.request_trial()
    valid_result = TrialResult.from_reward(trial.id, 1)
    with pytest.raises(NotFound):
        harness.report_results(valid_result, TrialResult.from_reward("0-another-nonce", 1))
    with pytest.raises(Conflict):
        harness.report_results(valid_result, TrialResult.from_reward(trial.id, 2))
    assert trial.state == "open"
    harness.report_results(valid_result, valid_result)
    assert harness.summary.budget_used == 1


def test_renewing_extends_a_lease_and_never_shortens_it():
    harness = StudyHarness()
    trial, completed = harness.request_trials(2).trials
    harness.report_reward(completed, 1)
    harness.advance_clock(9)
    assert harness.apply(RenewLeases([trial.id, completed.id, "malformed"], 10)) == [
        completed.id,
        "malformed",
    ]
    harness.apply(RenewLeases([trial.id], 1))
    assert harness.advance_clock(9) == []
    assert harness.advance_clock(1) == [trial]


def test_leases_do_not_expire_during_the_grace_period():
    harness = StudyHarness()
    old = harness.request_trial(lease_seconds=30)
    assert harness.advance_clock(1000, uptime_seconds=1) == []
    fresh = harness.request_trial(lease_seconds=2)
    assert harness.advance_clock(2, uptime_seconds=3) == [fresh]
    assert harness.advance_clock(27, uptime_seconds=30) == [old]


def test_fourth_consecutive_expiry_opens_an_outage_of_the_arm():
    harness = StudyHarness("a")
    outage_counts = []
    for _ in range(5):
        trial = harness.request_trial()
        harness.advance_clock(10)
        outage_counts.append(len(harness.summary.outage_state.outages))
    assert outage_counts == [0, 0, 0, 1, 1]
    assert (harness.summary.budget_used, harness.policy.pull_counts) == (0, [0])

    harness.report_reward(trial, 1)
    assert harness.policy.pull_counts == [1]  # The late result is observed once.
    harness.report_reward(harness.request_trial(), 1)
    harness.request_trial()
    harness.advance_clock(10)
    assert harness.summary.outage_state.outages == []


def test_arm_that_crashes_its_workers_gets_only_probes():
    harness = StudyHarness("ab", budget=200)
    while trials := harness.request_trials().trials:
        if trials[0].arm:
            harness.report_reward(trials[0], 1)
        harness.advance_clock(10)
    assert harness.summary.arms[1].completed == 200
    assert 4 < harness.summary.arms[0].expired <= 15


def test_a_mass_preemption_counts_once():
    harness = StudyHarness("a")
    for _ in range(2):
        harness.request_trials(50)
        assert len(harness.advance_clock(10)) == 50
    assert harness.policy.pull_counts == [0]
    assert harness.summary.outage_state.outages == []


def test_key_maps_to_the_same_trial_until_it_has_a_result():
    harness = StudyHarness(budget=2)
    trial = harness.request_trial(key="job")
    assert harness.request_trial(key="job") is trial
    harness.release_trial(trial)
    assert harness.request_trial(key="job") is trial
    harness.advance_clock(10)
    assert harness.request_trial(key="job") is trial
    assert harness.summary.open_trial_count == sum(harness.policy.pending_counts) == 1
    harness.report_reward(trial, 1)
    assert harness.request_trial(key="job") is not trial


def test_open_trials_are_limited():
    harness = StudyHarness(policy="round-robin")
    for _ in range(limits.MAX_OPEN_TRIALS // limits.MAX_TRIALS_PER_CALL):
        harness.request_trials(limits.MAX_TRIALS_PER_CALL)
    with pytest.raises(InvalidArgument, match="100,000 open trials"):
        harness.request_trials()


def test_seeds_fit_31_bits_never_repeat_and_follow_from_the_study_seed():
    seeds = generate_trial_seeds(7, [*range(200_000), *range(2**31 - 1000, 2**31)])
    assert len(set(seeds)) == len(seeds)
    assert 0 <= min(seeds) < 2**20 < 2**30 < max(seeds) < 2**31
    assert generate_trial_seeds(7, range(100)) == seeds[:100]
    assert not set(generate_trial_seeds(8, range(100))) & set(seeds[:100])


def test_an_update_rejected_by_the_policy_changes_nothing():
    harness = StudyHarness(policy="qomax-etc", budget=100)
    with pytest.raises(InvalidArgument, match="budget"):
        harness.apply(UpdateStudy(add_arms=[Arm("c")], new_limits={"budget": None}))
    assert len(harness.study.settings.arms) == len(harness.policy.pull_counts) == 2
    assert harness.transaction.prepare_commit().commit is None


def test_with_every_arm_paused_workers_wait():
    harness = StudyHarness()
    harness.apply(UpdateStudy(pause_arms=["a", "b"]))
    assert (harness.request_trials().trials, harness.request_trials().is_finished) == ([], False)
    harness.apply(UpdateStudy(resume_arms=["b"]))
    assert {trial.arm for trial in harness.request_trials(9).trials} == {1}


def test_spec_matches_the_initial_or_the_current_settings():
    harness = StudyHarness(budget=500, seed=1, policy_options={"q": 0.5})
    harness.apply(UpdateStudy(add_arms=[Arm("c")], new_limits={"budget": 20}))
    settings = harness.study.settings
    create_spec("ba", budget=500).validate_matches_settings("s", settings)
    create_spec("abc", budget=20, seed=1).validate_matches_settings("s", settings)
    for overrides, difference in [
        ({"arms": "abd"}, "arms: it has no 'd'"),
        ({"arms": "a"}, "arms: it also has 'b'"),
        ({"budget": None}, "budget: it has 20, not None"),
        ({"seed": 2}, "seed: it has 1, not 2"),
        ({"direction": "minimize"}, "direction"),
        ({"target": 1.0}, "target"),
        ({"policy": "round-robin"}, "policy: it has qomax-sda"),
        ({"policy_options": {"q": 0.9}}, "policy_options"),
    ]:
        with pytest.raises(Conflict, match=difference):
            create_spec(**{"budget": 500} | overrides).validate_matches_settings("s", settings)
