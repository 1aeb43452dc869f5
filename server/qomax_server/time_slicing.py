"""Cooperative yielding, so that long jobs share the event loop with RPCs."""

import asyncio
import time

_SLICE_SECONDS = 0.005


async def yield_to_calls() -> None:
    # An RPC needs several event loop iterations, so sleep(0) would not let it complete.
    await asyncio.sleep(0.001)


class TimeSlicer:
    """Await `yield_if_due` between the short steps of a long job."""

    def __init__(self) -> None:
        self._slice_deadline = time.monotonic() + _SLICE_SECONDS

    async def yield_if_due(self) -> None:
        if time.monotonic() > self._slice_deadline:
            await yield_to_calls()
            self._slice_deadline = time.monotonic() + _SLICE_SECONDS
