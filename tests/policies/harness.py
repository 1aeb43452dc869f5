"""Run a policy on fixed reward sequences, with one worker or several."""

import itertools
import random

from qomax_server.policies import FAILED_SCORE

REWARD_SAMPLERS = {
    "pareto": lambda rng, arm, pull: rng.paretovariate(1.1 + arm / 2),
    "identical": lambda rng, arm, pull: rng.random(),
    "decreasing": lambda rng, arm, pull: -pull - arm / 10,
    "constant": lambda rng, arm, pull: 1.0,
    "discrete": lambda rng, arm, pull: float(rng.randint(1, 6 + arm)),
    "rare ceiling": lambda rng, arm, pull: min(300.0, rng.paretovariate(1 + arm)),
    "flaky": lambda rng, arm, pull: FAILED_SCORE if rng.random() < 0.6 else rng.gauss(-5, 1 + arm),
    "failing": lambda rng, arm, pull: FAILED_SCORE,
}


def create_streams(sample_reward, arm_count, seed=0):
    """Return one infinite reward iterator per arm, independent of the order of the pulls."""

    def generate_rewards(arm):
        rng = random.Random(f"{seed}/{arm}")
        for pull in itertools.count():
            yield sample_reward(rng, arm, pull)

    return [generate_rewards(arm) for arm in range(arm_count)]


def record_scores(policy, arm, *scores):
    """Start one pull of `arm` per score, and observe the scores."""
    policy.start_pulls(arm, len(scores))
    policy.observe_scores(arm, scores, 0.0)


def run_sequential(policy, streams, pull_count, max_bulk_size=None):
    """Run `pull_count` pulls as one worker, and return `policy`."""
    while pull_count:
        for arm, count in policy.select_arms(min(pull_count, max_bulk_size or pull_count)):
            policy.start_pulls(arm, count)
            policy.observe_scores(arm, [next(streams[arm]) for _ in range(count)], float(count))
            pull_count -= count
    return policy


def run_parallel(policy, streams, pull_count, worker_count, seed=0):
    """Complete pending pulls in random order, and yield after each score."""
    rng = random.Random(seed)
    pending_arms = []
    for _ in range(pull_count):
        while len(pending_arms) < worker_count:
            for arm, count in policy.select_arms(worker_count - len(pending_arms)):
                policy.start_pulls(arm, count)
                pending_arms += [arm] * count
        arm = pending_arms.pop(rng.randrange(len(pending_arms)))
        policy.observe_scores(arm, [next(streams[arm])], 1.0)
        yield
