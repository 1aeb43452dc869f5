"""Runs simulated workers against the study layer, with a simulated clock."""

import heapq
import itertools
import json
import random
from typing import NamedTuple

from qomax_server.samplers.registry import run_sampling_task
from qomax_server.study.arm import Arm
from qomax_server.study.requests import TrialResult
from qomax_server.study.sampling import AssignParams
from tests.study.harness import StudyHarness

BEST_ARM = 3
SPACE = json.dumps({"x": {"type": "float", "low": 0, "high": 1, "when": {}}})
TRIAL_SECONDS = 0.02
FAILURE_SECONDS = 0.002
POLL_SECONDS = 0.03


class Attempt(NamedTuple):
    """What a failure rule may depend on."""

    arm: int
    host: str
    time: float
    reward_count: int
    generator: random.Random


class Simulation(StudyHarness):
    """Five arms, of which `BEST_ARM` has the best rewards. Failures are faster than successes."""

    def __init__(self, kind, budget, seed):
        space = SPACE if kind == "spaces" else ""
        super().__init__(
            [Arm(str(index), space=space) for index in range(5)],
            policy=None if space else kind,
            budget=budget,
            seed=seed,
        )
        self.generator = random.Random(seed)
        self.reward_count = 0
        self.failures = []
        self.are_failures_expected = False
        self.outages_by_host = {}

    @property
    def trials(self):
        return list(self.transaction.trials.values())

    @property
    def is_finished(self):
        return self.summary.is_finished(self.study.settings)

    def compute_best_arm_share(self, start=0):
        arms = [trial.arm for trial in self.trials if trial.state in ("completed", "failed")]
        return arms[start:].count(BEST_ARM) / len(arms[start:])

    def run_workers(self, hosts, should_fail=lambda attempt: False, seconds=1e6):
        """Run one worker per entry of `hosts`, until the study finishes or `seconds` pass."""
        deadline = self.transaction.now + seconds
        order = itertools.count()
        queue = [(self.transaction.now, next(order), host, None) for host in hosts]
        while queue:
            self.transaction.now, index, host, result = heapq.heappop(queue)
            if result:
                self.report_results(result)
                self.reward_count += result.state == "completed"
            if self.transaction.now > deadline:
                continue
            assignment = self.request_trials(worker=f"{host}:{index}")
            if assignment.outage:
                self.outages_by_host[host] = assignment.outage
            if not assignment.is_finished:
                result = None
                delay = POLL_SECONDS
                if assignment.trials:
                    result, delay = self._evaluate_trial(assignment.trials[0], host, should_fail)
                delay *= self.generator.uniform(0.5, 1.5)
                heapq.heappush(queue, (self.transaction.now + delay, next(order), host, result))
        return self

    def _evaluate_trial(self, trial, host, should_fail):
        if trial.params is None:
            progress = self.apply(AssignParams([trial.id]))
            results = {arm: run_sampling_task(task) for arm, task in progress.task_by_arm.items()}
            self.apply(AssignParams([trial.id], results, progress.epoch))
        attempt = Attempt(trial.arm, host, self.transaction.now, self.reward_count, self.generator)
        if should_fail(attempt):
            self.failures.append(trial)
            return TrialResult.from_failure(
                trial.id, "ConnectionError", is_expected=self.are_failures_expected
            ), FAILURE_SECONDS
        reward = self.generator.gauss(3 * (trial.arm == BEST_ARM), 1)
        if trial.params:
            reward -= 4 * (json.loads(trial.params)["x"] - 0.3) ** 2
        return TrialResult.from_reward(trial.id, reward), TRIAL_SECONDS
