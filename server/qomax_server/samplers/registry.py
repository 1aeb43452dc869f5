"""Run a sampling task with the sampler that it names. NumPy is loaded on first use."""

from qomax_server.samplers import uniform
from qomax_server.samplers.tasks import SamplingResult, SamplingTask
lazy from qomax_server.samplers import gaussian_process


def run_sampling_task(task: SamplingTask) -> SamplingResult:
    if task.sampler_name == "random":
        proposals = uniform.propose(task.space, task.tried, task.count, task.seed)
        model_state: list[float] = []
    else:
        proposals, model_state = gaussian_process.propose(
            task.space,
            task.observations,
            task.pending,
            task.tried,
            task.model_state,
            task.count,
            task.seed,
            log_costs=task.log_costs,
            cost_limit=task.cost_limit,
            prior_configurations=task.prior_configurations,
        )
    repeat_flags = [task.space.get_fingerprint(params) in task.tried for params in proposals]
    return SamplingResult(proposals, repeat_flags, model_state)
