"""Collecting configurations that have not been tried. This module does not import NumPy."""

from collections.abc import Container, Iterator

from qomax_server.samplers.space import Params, SearchSpace

MAX_REJECTION_COUNT = 64
"""After this many consecutive uniform samples were already tried, enumeration takes over."""


class Proposals:
    """Up to `count` distinct configurations whose fingerprints are not in `tried`."""

    def __init__(self, space: SearchSpace, tried: Container[int], count: int) -> None:
        self.configurations: list[Params] = []
        self.missing_count = count
        self._space = space
        self._tried = tried
        self._fingerprints: set[int] = set()

    def add_if_untried(self, params: Params) -> bool:
        """Add `params` unless it was tried or already added. Return whether it was added."""
        fingerprint = self._space.get_fingerprint(params)
        if fingerprint is not None:
            if fingerprint in self._fingerprints or fingerprint in self._tried:
                return False
            self._fingerprints.add(fingerprint)
        self.add(params)
        return True

    def add(self, params: Params) -> None:
        """Add `params`, even if it is a repeat."""
        self.configurations.append(params)
        self.missing_count -= 1

    def fill_from(self, configurations: Iterator[Params]) -> None:
        """Add the untried ones of `configurations`, and consume no more than are needed."""
        while self.missing_count and (params := next(configurations, None)) is not None:
            self.add_if_untried(params)

    def fill_uniformly(self, seed: int, cursor: int = 0) -> int:
        """Add untried configurations until none is missing or the space is exhausted.

        Args:
            seed: Selects the uniform samples.
            cursor: A rank in the space's enumeration below which every configuration is tried.

        Returns:
            The new cursor. It equals the space's size once every configuration is in `tried`.
        """
        rejection_count = 0
        sample_seed = seed << 32
        while self.missing_count and rejection_count < MAX_REJECTION_COUNT:
            sample_seed += 1
            is_added = self.add_if_untried(self._space.sample(sample_seed))
            rejection_count = 0 if is_added else rejection_count + 1
        if self.missing_count:
            for rank, params in enumerate(self._space.iterate_configurations(cursor), cursor):
                # The caller may discard proposals, so the cursor passes only those in `tried`.
                if rank == cursor and self._space.get_fingerprint(params) in self._tried:
                    cursor += 1
                elif self.add_if_untried(params) and not self.missing_count:
                    break
        return cursor
