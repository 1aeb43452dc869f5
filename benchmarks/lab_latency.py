"""Measure each policy's CPU time per trial, with 1,000 arms and 32 pending trials."""

import random
import time
from collections import deque

import click

from qomax_server.policies import POLICIES, create_policy, parse_policy_spec

ARM_COUNT = 1000
PENDING_TRIAL_COUNT = 32
BULK_SIZE = 10_000


def measure_latency(
    policy_spec: str, *, warmup_trial_count: int, trial_count: int
) -> tuple[float, float]:
    """Return the CPU seconds per trial, and the CPU seconds to select `BULK_SIZE` pulls."""
    name, options = parse_policy_spec(policy_spec)
    policy = create_policy(name, ARM_COUNT, seed=0, budget=10**6, options=options)
    rng = random.Random(0)

    def report_rewards(arm: int, count: int) -> None:
        rewards = [rng.paretovariate(1.1 + arm / 200) for _ in range(count)]
        policy.observe_scores(arm, rewards, count * (1 + arm % 7))

    while remaining_count := warmup_trial_count - sum(policy.pull_counts):
        allocations = policy.select_arms(min(remaining_count, 1000))
        for arm, count in allocations:
            policy.start_pulls(arm, count)
        for arm, count in allocations:
            report_rewards(arm, count)

    pending_arms: deque[int] = deque()
    start_time = time.process_time()
    for _ in range(trial_count):
        [(arm, _)] = policy.select_arms(1)
        policy.start_pulls(arm, 1)
        pending_arms.append(arm)
        if len(pending_arms) > PENDING_TRIAL_COUNT:
            report_rewards(pending_arms.popleft(), 1)
    end_time = time.process_time()
    policy.select_arms(BULK_SIZE)
    return (end_time - start_time) / trial_count, time.process_time() - end_time


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("policies", nargs=-1)
@click.option("--history", "warmup_trial_count", default=50_000, help="Untimed warm-up trials.")
@click.option("--trials", "trial_count", default=5000, help="Timed trials.")
def main(policies: tuple[str, ...], warmup_trial_count: int, trial_count: int) -> None:
    click.echo(f"{'policy':20} {'µs per trial':>12} {f'ms to select {BULK_SIZE:,}':>20}")
    for policy in policies or POLICIES:
        trial_seconds, bulk_seconds = measure_latency(
            policy, warmup_trial_count=warmup_trial_count, trial_count=trial_count
        )
        click.echo(f"{policy:20} {trial_seconds * 1e6:12.0f} {bulk_seconds * 1e3:20.1f}")


if __name__ == "__main__":
    main()
