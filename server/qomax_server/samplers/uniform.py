"""The `random` sampler: uniform sampling without replacement."""

from collections.abc import Container

from qomax_server.samplers.proposals import Proposals
from qomax_server.samplers.space import Params, SearchSpace


def propose(space: SearchSpace, tried: Container[int], count: int, seed: int) -> list[Params]:
    """Return `count` configurations. One repeats only if the space has no untried one left."""
    proposals = Proposals(space, tried, count)
    proposals.fill_uniformly(seed)
    while proposals.missing_count:
        proposals.add(space.sample(seed + proposals.missing_count))
    return proposals.configurations
