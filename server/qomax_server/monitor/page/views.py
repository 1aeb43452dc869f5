"""Request handlers for the study list, the study page and one whole trial."""

import asyncio
import math
import shlex
import time
from collections.abc import Awaitable
from contextlib import suppress

from aiohttp import web

from qomax_server.config import ServerConfig
from qomax_server.errors import DataLossError, InvalidArgument, NotFound
from qomax_server.formatting import choose_precision
from qomax_server.monitor.page.analysis import AnalysisLoader
from qomax_server.monitor.page.cache import PartCache
from qomax_server.monitor.page.failures import FailureLoader
from qomax_server.monitor.page.overview import IDLE_SECONDS, build_overview
from qomax_server.monitor.page.parameters import ParameterLoader
from qomax_server.monitor.page.rendering import create_response, render_page
from qomax_server.monitor.page.study_page import build_study_context, rank_arms_with_spaces
from qomax_server.monitor.page.trial_list import encode_trial
from qomax_server.monitor.page.trial_reading import find_trial
from qomax_server.store import Store, StoreError, overview, studies, trials
from qomax_server.store.studies import StoredStudy
from qomax_server.study import limits
from qomax_server.study.trial import parse_trial_number
from qomax_server.time_slicing import TimeSlicer

STUDIES_PER_PAGE = 50
_MAX_SELECTABLE_ARMS = 500
_FAILURE_TIMEOUT_SECONDS = 0.03
_STATE_ORDER = ("running", "idle", "finished")
_WILDCARD_HOSTS = ("0.0.0.0", "::")


class PageViews:
    def __init__(self, store: Store, part_cache: PartCache, config: ServerConfig) -> None:
        self._store = store
        self._part_cache = part_cache
        self._config = config

    async def handle_study_list(self, request: web.Request) -> web.Response:
        return await _render_or_error_page(self._render_study_list(request))

    async def handle_study(self, request: web.Request) -> web.Response:
        return await _render_or_error_page(self._render_study(request))

    async def handle_trial(self, request: web.Request) -> web.Response:
        return await _render_or_error_page(self._render_trial(request))

    async def _render_study_list(self, request: web.Request) -> web.Response:
        name_filter = request.query.get("find", "")
        words = name_filter.casefold().split()
        names = [
            name
            for name in await self._list_study_names()
            if all(word in name.casefold() for word in words)
        ]
        page_count = max(1, math.ceil(len(names) / STUDIES_PER_PAGE))
        page_number = min(_parse_query_number(request, "page") or 1, page_count)
        offset = (page_number - 1) * STUDIES_PER_PAGE
        page_names = names[offset : offset + STUDIES_PER_PAGE]
        overviews = []
        time_slicer = TimeSlicer()
        async for stored in studies.iterate_studies(self._store, page_names):
            overviews.append(build_overview(stored))
            await time_slicer.yield_if_due()
        overviews.sort(key=lambda study: _STATE_ORDER.index(study.state))
        return await render_page(
            "studies.html",
            studies=overviews,
            study_count=len(names),
            precision=choose_precision(study.best_reward for study in overviews),
            name_filter=name_filter,
            page_number=page_number,
            page_count=page_count,
            commands=[
                self._format_command(request, "create", "demo", "small", "large"),
                self._format_run_command(request, "demo", has_params=False),
            ],
            requires_token=bool(self._config.tokens),
        )

    async def _list_study_names(self) -> list[str]:
        """Return the active studies by name, so that commits do not reorder them, then by age."""
        async with self._store.open_reader() as db:
            time_by_name = await overview.list_update_times(db)
            open_names = set(await trials.list_study_names_with_open_trials(db))
        idle_time = time.time() - IDLE_SECONDS
        return sorted(
            time_by_name,
            key=lambda name: (
                -idle_time if name in open_names else -min(time_by_name[name], idle_time),
                name,
            ),
        )

    async def _render_study(self, request: web.Request) -> web.Response:
        stored = await self._read_study(request)
        arms = rank_arms_with_spaces(stored)[:_MAX_SELECTABLE_ARMS]
        selected_arm = _parse_query_number(request, "arm")
        arms.sort(key=lambda arm: arm != selected_arm)
        analysis, panels = await asyncio.gather(
            self._part_cache.get_part(stored, AnalysisLoader),
            self._part_cache.get_part(stored, ParameterLoader, *arms[:1]),
        )
        # Its first load can scan every trial, which must not delay the other parts.
        failures = await self._part_cache.get_part(
            stored, FailureLoader, timeout_seconds=_FAILURE_TIMEOUT_SECONDS
        )
        context = await build_study_context(
            self._store,
            stored,
            analysis=analysis,
            failures=failures,
            panels=panels,
            selectable_arms=arms,
        )
        return await render_page(
            "study.html",
            commands=[self._format_run_command(request, stored.name, has_params=bool(arms))],
            requires_token=bool(self._config.tokens),
            **context,
        )

    async def _render_trial(self, request: web.Request) -> web.Response:
        stored = await self._read_study(request)
        number = parse_trial_number(request.query.get("number", ""))
        if (trial := await find_trial(self._store, stored, number)) is None:
            raise NotFound(f"Study {limits.quote(stored.name)} has no such trial.")
        text = encode_trial(trial, stored, choose_precision(()), has_text=True, is_whole=True)
        return create_response(text, "application/json")

    async def _read_study(self, request: web.Request) -> StoredStudy:
        # The name is a query parameter, because browsers resolve ".." in a path even if escaped.
        name = request.query.get("name", "")
        limits.validate_name("name", name)
        async with self._store.open_reader() as db:
            stored = await studies.find_study(db, name)
        if stored is None:
            raise NotFound(f"Study {limits.quote(name)} does not exist.")
        return stored

    def _format_run_command(
        self, request: web.Request, study_name: str, *, has_params: bool
    ) -> str:
        worker_command = "./solve {arm} {seed}" + " {params}" * has_params
        return f"{self._format_command(request, 'run', study_name)} -- {worker_command}"

    def _format_command(self, request: web.Request, command: str, *arguments: str) -> str:
        """Return a shell command that connects to this server from the viewer's machine."""
        address = self._config.listen
        if address.host in _WILDCARD_HOSTS or self._config.tls:
            with suppress(ValueError):  # The Host header is malformed.
                address = address._replace(host=request.url.host or address.host)
        options = ["--address", str(address), *(["--tls"] if self._config.tls else [])]
        return shlex.join(["qomax", command, *arguments, *options])


def _parse_query_number(request: web.Request, key: str) -> int | None:
    text = request.query.get(key, "")
    return int(text) if text.isdecimal() and len(text) < 9 else None


async def _render_or_error_page(response: Awaitable[web.Response]) -> web.Response:
    try:
        return await response
    except (NotFound, InvalidArgument) as error:
        return await render_page("error.html", status=404, title="Not found", error=error)
    except DataLossError as error:
        return await render_page("error.html", status=500, title="Study damaged", error=error)
    except StoreError as error:
        return await render_page("error.html", status=503, title="Store unavailable", error=error)
