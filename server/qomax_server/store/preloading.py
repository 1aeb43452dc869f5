"""Parse search spaces in time slices, before a step that would parse them all at once."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from qomax_server.study.arm import Arm
from qomax_server.time_slicing import TimeSlicer


@asynccontextmanager
async def preload_search_spaces(arms: Iterable[Arm]) -> AsyncIterator[None]:
    """Keep the spaces of `arms` referenced, so that `Arm.get_search_space` is a lookup."""
    time_slicer = TimeSlicer()
    spaces = []
    for arm in arms:
        if arm.space:
            spaces.append(space := arm.get_search_space())
            _ = space.size, space.max_json_bytes  # The space caches both.
            await time_slicer.yield_if_due()
    yield
