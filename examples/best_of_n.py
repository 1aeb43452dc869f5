"""Best-of-N generation under a spending limit, from asyncio.

The generator is a local simulation: its prices, scores and rate limits are made up. To use real
models, replace `simulate_generation` with a call to your provider and your scoring function.

Usage, with `qomax serve` running: python examples/best_of_n.py [MAX_COST]
"""

import asyncio
import random
import sys
from dataclasses import dataclass

import qomax

CONCURRENCY = 8
ARMS = {
    "large": {"model": "large", "temperature": 0.7},
    "small-focused": {"model": "small", "temperature": 0.3},
    "small-diverse": {"model": "small", "temperature": 1.0},
}
SIMULATED_PRICE_PER_TOKEN = {"large": 20e-6, "small": 2e-6}
SIMULATED_MEAN_SCORE = {"large": 62, "small": 55}
SIMULATED_RATE_LIMIT_PROBABILITY = 0.1


class RateLimitError(Exception):
    retry_after_seconds = 0.05


@dataclass(frozen=True)
class Generation:
    text: str
    score: float
    cost: float


async def simulate_generation(*, model: str, temperature: float, seed: int) -> Generation:
    rng = random.Random(seed)
    await asyncio.sleep(rng.uniform(0.002, 0.01))
    if rng.random() < SIMULATED_RATE_LIMIT_PROBABILITY:
        raise RateLimitError
    return Generation(
        text=f"Simulated answer {seed} of the {model} model",
        score=rng.gauss(SIMULATED_MEAN_SCORE[model], 10 * temperature),
        cost=rng.randint(300, 700) * SIMULATED_PRICE_PER_TOKEN[model],
    )


async def generate_candidate(trial: qomax.AsyncTrial) -> float | None:
    try:
        generation = await simulate_generation(**trial.params, seed=trial.seed)
    except RateLimitError as error:
        # This is not a failure of the arm. All workers use the other arms during the delay.
        await trial.release(retry_after_seconds=error.retry_after_seconds)
        return None
    trial.cost = generation.cost
    trial.metadata["text"] = generation.text
    return generation.score


async def main(max_cost: float = 0.5) -> None:
    async with qomax.AsyncClient() as client:
        study = await client.create_study("answers", ARMS, max_cost=max_cost, seed=0)
        async with asyncio.TaskGroup() as group:
            for _ in range(CONCURRENCY):
                group.create_task(study.optimize(generate_candidate))

        status = await study.status()
        print(f"Spent ${status.cost:.3f} of ${max_cost:.3f} on simulated generations")
        for arm in status.arms.values():
            print(f"  {arm.name:14} {arm.completed:4} answers  ${arm.cost:.3f}")
        for record in await study.list_best_trials(3):
            print(f"{record.reward:.1f}  {record.metadata['text']}")


if __name__ == "__main__":
    asyncio.run(main(*map(float, sys.argv[1:])))
