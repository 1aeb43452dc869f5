"""The duration of a trial whose parameters are sampled."""

from qomax_server.study.arm import Arm
from qomax_server.study.sampling import assign_params
from tests.study.harness import StudyHarness

CONTINUOUS_ARM = Arm("continuous", space='{"x": {"type": "float", "low": 0, "high": 1}}')


def test_duration_starts_when_the_parameters_are_assigned():
    harness = StudyHarness([CONTINUOUS_ARM])
    trial = harness.request_trial()
    harness.advance_clock(2)
    assign_params(harness.transaction, [trial], ['{"x": 0.5}'])
    harness.advance_clock(3)
    harness.report_reward(trial, 1)
    assert trial.seconds == harness.summary.arms[0].seconds == 3
