"""Read the studies that a new study names as its prior."""

import asyncio
from collections.abc import Sequence

from qomax_server.errors import NotFound
from qomax_server.store import Store
from qomax_server.store.recovery import rebuild_study
from qomax_server.store.studies import StudyNotFound
from qomax_server.study.limits import quote
from qomax_server.study.prior_sources import PriorBuilder
from qomax_server.study.priors import Prior
from qomax_server.study.settings import Settings


async def load_prior(store: Store, study_names: Sequence[str], settings: Settings) -> Prior:
    """Return the prior for a new study with `settings`. One source is in memory at a time."""
    builder = PriorBuilder(settings)
    for name in study_names:
        try:
            _, source = await rebuild_study(store, name)
        except StudyNotFound:
            raise NotFound(f"prior: there is no study {quote(name)}") from None
        await asyncio.to_thread(builder.add_source, name, source)
    return await asyncio.to_thread(builder.build_prior)
