"""How often the sampler refits its model."""

RESULTS_PER_EXTRA_PROPOSAL = 24
"""A queued proposal misses at most one in this many of the arm's results."""

MAX_PROPOSAL_COUNT = 32


def get_proposal_count(observation_count: int) -> int:
    """Return how many proposals one call should produce for an arm with this many results."""
    return min(1 + observation_count // RESULTS_PER_EXTRA_PROPOSAL, MAX_PROPOSAL_COUNT)
