"""The background task that prunes one study after another, in a small share of the time."""

import asyncio
import logging
import time
from collections.abc import Callable

from msgspec import DecodeError

from qomax_server.errors import DataLossError
from qomax_server.store import Store, StoreError, pruning
from qomax_server.study.limits import quote

logger = logging.getLogger("qomax")

_POLL_INTERVAL_SECONDS = 60
_MIN_STABLE_SECONDS = 600
"""After an outage or a clock step, workers may still be retrying calls with old request ids."""
_IDLE_SECONDS_PER_WORK_SECOND = 9


async def run_pruning_loop(store: Store, get_stable_seconds: Callable[[], float]) -> None:
    """`get_stable_seconds` returns the time since the last outage or clock step."""
    while True:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        try:
            while get_stable_seconds() >= _MIN_STABLE_SECONDS and (
                name := await pruning.claim_due_study(store)
            ):
                await _prune_study(store, name)
        except StoreError as error:
            logger.warning("Pruning was interrupted, and resumes within a day: %s", error)


async def _prune_study(store: Store, name: str) -> None:
    start_time = time.monotonic()
    try:
        async for _ in pruning.prune_study(store, name):
            await asyncio.sleep(_IDLE_SECONDS_PER_WORK_SECOND * (time.monotonic() - start_time))
            start_time = time.monotonic()
    except (DataLossError, DecodeError) as error:
        logger.error("Cannot prune study %s: %s", quote(name), error)
