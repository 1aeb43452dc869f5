"""Handles to a study: requesting trials, reporting results, queries and updates."""

import itertools
import math
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping
from types import EllipsisType
from typing import Any, SupportsFloat

from qomax._arms import Arms, convert_arms
from qomax._connection import Connection
from qomax._converters import (
    Metadata,
    build_message,
    convert_cost,
    convert_number,
    convert_strings,
    convert_subset,
    encode_json,
    encode_metadata,
    format_reason,
)
from qomax._imports import send_import
from qomax._leases import MAX_TRIALS_PER_CALL
from qomax._optimize import Objective, OptimizeLoop
from qomax._sync import make_async, make_sync, make_sync_iterator
from qomax.errors import InvalidArgument
from qomax.records import STATE_BY_CODE, Event, Record, State, Status
from qomax.trial import AsyncTrial, BaseTrial, Trial
from qomax.v1 import qomax_pb2 as pb

_CODE_BY_STATE = frozendict((state, code) for code, state in STATE_BY_CODE.items())


class BaseStudy[T: BaseTrial]:
    """The implementation that `Study` and `AsyncStudy` share."""

    name: str
    _trial_type: type[T]

    def __init__(self, connection: Connection, name: str) -> None:
        build_message(pb.GetStudyRequest, study=name)  # Rejects a name that protobuf cannot encode.
        self.name = name
        self._connection = connection

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    async def _next_arm(
        self,
        *,
        arms: Iterable[str] | None = None,
        timeout: float | None = None,
        lease_seconds: float | None = None,
        key: str | None = None,
    ) -> T | None:
        """Request one trial.

        The call waits during an outage, while the worker's arms are paused or suspended, and while
        open trials reserve the remaining budget or cost, unless the calling thread or task has an
        open trial of this study.

        Args:
            arms: The names of the arms that this worker can run. The default is all.
            timeout: The maximum wait in seconds. By default there is no limit.
            lease_seconds: The duration of a fixed lease. By default the client renews the lease
                until the trial is closed.
            key: Calls with the same key return the same trial until it has a result.

        Returns:
            The trial, or None if the study is finished or the caller would wait for itself.

        Raises:
            TimeoutError: No trial was available within `timeout`.
            WorkerStopped: The caller's trials kept failing during an outage.
        """
        response = await self._connection.request_trials(
            self.name,
            count=1,
            arms=convert_subset(arms),
            deadline=_compute_deadline(timeout),
            fixed_lease_seconds=lease_seconds,
            key=key,
        )
        trials = self._build_trials(response, is_shared=bool(key))
        return trials[0] if trials else None

    async def _next_arms(
        self,
        n: int,
        *,
        arms: Iterable[str] | None = None,
        timeout: float | None = None,
        lease_seconds: float | None = None,
    ) -> list[T]:
        """Request several trials in one call, which waits as `next_arm` does.

        Args:
            n: The maximum number of trials, up to 10,000.
            arms: The names of the arms that this worker can run. The default is all.
            timeout: The maximum wait in seconds. By default there is no limit.
            lease_seconds: The duration of a fixed lease. By default the client renews the leases.

        Returns:
            Up to `n` trials. The list is empty where `next_arm` would return None.

        Raises:
            TimeoutError: No trial was available within `timeout`.
            WorkerStopped: The caller's trials kept failing during an outage.
        """
        response = await self._connection.request_trials(
            self.name,
            count=n,
            arms=convert_subset(arms),
            deadline=_compute_deadline(timeout),
            fixed_lease_seconds=lease_seconds,
        )
        return self._build_trials(response)

    async def _report(
        self,
        trial_id: str,
        reward: SupportsFloat,
        metadata: Metadata | None = None,
        *,
        cost: SupportsFloat | None = None,
    ) -> None:
        """Store the reward of a trial that any process requested.

        Args:
            trial_id: The id of the trial.
            reward: Any value with `__float__`. NaN or infinity fails the trial.
            metadata: JSON or NumPy values to store with the result, up to 256 KiB.
            cost: The trial's cost in any unit, 0 or more.

        Raises:
            NotFound: The trial does not exist.
            Conflict: The trial has a different result.
        """
        result = build_message(
            pb.Result,
            trial_id=trial_id,
            reward=convert_number("reward", reward),
            metadata_json=encode_metadata(metadata),
            cost=convert_cost(cost),
        )
        await self._connection.report_results(self.name, [result])

    async def _fail(
        self,
        trial_id: str,
        reason: object = "",
        metadata: Metadata | None = None,
        *,
        expected: bool = False,
        cost: SupportsFloat | None = None,
    ) -> None:
        """Fail a trial that any process requested. This uses budget, unless there is an outage.

        Args:
            trial_id: The id of the trial.
            reason: A message or an exception, stored as at most 4,096 characters of text.
            metadata: JSON or NumPy values to store with the result, up to 256 KiB.
            expected: Whether the failure is a deliberate outcome, as for `Trial.fail`.
            cost: The trial's cost in any unit, 0 or more.

        Raises:
            NotFound: The trial does not exist.
            Conflict: The trial has a different result.
        """
        result = build_message(
            pb.Result,
            trial_id=trial_id,
            failure=format_reason(reason),
            expected=expected,
            metadata_json=encode_metadata(metadata),
            cost=convert_cost(cost),
        )
        await self._connection.report_results(self.name, [result])

    async def _release(self, trial_id: str, retry_after_seconds: float | None = None) -> None:
        """Close a trial that any process requested, without a result. This uses no budget.

        Args:
            trial_id: The id of the trial.
            retry_after_seconds: Also suspend the arm for this long, as after a rate limit.

        Raises:
            NotFound: The trial does not exist.
        """
        result = build_message(
            pb.Result, trial_id=trial_id, release=True, retry_after_seconds=retry_after_seconds
        )
        await self._connection.report_results(self.name, [result])

    async def _report_many(
        self,
        rewards: Mapping[str, SupportsFloat],
        *,
        costs: Mapping[str, SupportsFloat] = frozendict(),
    ) -> None:
        """Store several rewards atomically.

        Args:
            rewards: Up to 10,000 rewards, keyed by trial id.
            costs: The costs of those trials, keyed by trial id.

        Raises:
            NotFound: One of the trials does not exist.
            Conflict: One of the trials has a different result.
        """
        if not isinstance(rewards, Mapping):
            raise InvalidArgument(
                f"rewards: must be a dict from trial id to reward, not {rewards!r:.80}"
            )
        if not isinstance(costs, Mapping) or not costs.keys() <= rewards.keys():
            raise InvalidArgument(
                f"costs: must be a dict from trial ids in rewards to costs, not {costs!r:.80}"
            )
        results = [
            build_message(pb.Result, trial_id=trial_id, reward=convert_number("reward", reward))
            for trial_id, reward in rewards.items()
        ]
        for result in results if costs else ():
            if (cost := convert_cost(costs.get(result.trial_id))) is not None:
                result.cost = cost
        if results:
            await self._connection.report_results(self.name, results)

    async def _optimize(
        self,
        fn: Objective[T],
        *,
        n_trials: int | None = None,
        timeout: float | None = None,
        trial_timeout: float | None = None,
        arms: Iterable[str] | None = None,
        show_progress: bool = False,
    ) -> None:
        """Evaluate trials sequentially and report their rewards, until the study is finished.

        An exception from `fn` is logged and fails its trial. Trials that are faster than a round
        trip are requested and reported in bulk, and each result is sent within about 50 ms.

        Args:
            fn: The objective. It receives a trial, and returns the reward or closes the trial.
            n_trials: The maximum number of trials for this call.
            timeout: The number of seconds after which this call starts no more trials.
            trial_timeout: The number of seconds after which a running trial fails. A coroutine is
                cancelled. A function runs in a thread, which ends when it next runs Python code.
            arms: The names of the arms that this worker can run. The default is all.
            show_progress: Whether to show a progress bar with the best reward, on standard error.

        Raises:
            Exception: The latest exception from `fn`, if its trials keep failing during an outage.
            WorkerStopped: The same, if the latest trial failed without an exception.
        """
        if not callable(fn):
            raise InvalidArgument(f"fn: must be a function of a trial, not {fn!r:.80}")
        if trial_timeout is not None:
            trial_timeout = convert_number("trial_timeout", trial_timeout)
            if not trial_timeout > 0:
                raise InvalidArgument(f"trial_timeout: must be above 0, not {trial_timeout}")
        loop = OptimizeLoop(
            self,
            fn,
            arms=convert_subset(arms),
            max_trial_count=_convert_limit("n_trials", n_trials),
            deadline=_compute_deadline(timeout),
            trial_timeout=trial_timeout,
        )
        await loop.run(show_progress)

    async def _status(self) -> Status:
        """Fetch the study's current status.

        Returns:
            The settings, the trial counts, the leader and the best result.
        """
        return Status.from_message(await self._fetch_study_message())

    async def _history(
        self, *, state: State | None = None, start: str | None = None
    ) -> AsyncIterator[Record]:
        """Iterate over the study's trials, fetching one page at a time.

        Args:
            state: Include only the trials in this state.
            start: The id of the trial to start from, inclusive.

        Yields:
            The imported trials, then the others in the order in which they were opened.
        """
        if state is not None and state not in _CODE_BY_STATE:
            raise InvalidArgument(
                f"state: must be one of {', '.join(_CODE_BY_STATE)}, not {state!r:.80}"
            )
        request = build_message(
            pb.ListTrialsRequest,
            study=self.name,
            state=state and _CODE_BY_STATE[state],
            start_trial_id=start,
        )
        while True:
            page: pb.ListTrialsResponse = await self._connection.call_method("ListTrials", request)
            for record in page.trials:
                yield Record.from_message(record)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def _list_best_trials(self, count: int = 10, *, arm: str | None = None) -> list[Record]:
        """Fetch the completed trials with the best rewards.

        Args:
            count: The maximum number of trials, up to 100.
            arm: Include only the trials of this arm.

        Returns:
            The trials, best first. Among equal rewards, an earlier trial comes first.
        """
        request = build_message(pb.ListBestTrialsRequest, study=self.name, count=count, arm=arm)
        response: pb.ListBestTrialsResponse = await self._connection.call_method(
            "ListBestTrials", request
        )
        return [Record.from_message(record) for record in response.trials]

    async def _render_report(self) -> str:
        """Fetch the study's status page as a report.

        Returns:
            One self-contained HTML document, which opens with no server.
        """
        request = pb.RenderReportRequest(study=self.name)
        response: pb.RenderReportResponse = await self._connection.call_method(
            "RenderReport", request
        )
        return response.html

    async def _watch(self, *, after: int = 0) -> AsyncIterator[Event]:
        """Iterate over past events, then wait for new ones until the study is finished.

        Args:
            after: Skip the events up to and including this `sequence` number.

        Yields:
            Each new best result, leader change, outage and recovery, and the end of the study.
        """
        study_id = (await self._fetch_study_message()).id
        request = build_message(
            pb.WatchStudyRequest, study=self.name, after=after, id=study_id, include_outages=True
        )
        while True:
            page: pb.WatchStudyResponse = await self._connection.call_method("WatchStudy", request)
            for event in page.events:
                request.after = event.sequence
                yield Event.from_message(event)
            if page.last:
                return

    async def _import_records(self, records: Iterable[Record]) -> int:
        """Import results atomically. Imported results use no budget.

        Args:
            records: The trials to import. Only completed and failed ones are used, and those
                whose `id` or `source_id` the study already has are skipped. A record has no
                direction, so its reward must be comparable with those of this study.

        Returns:
            The number of results that were added.
        """
        return (await send_import(self._connection, self.name, records)).imported

    async def _update(
        self,
        *,
        add_arms: Arms = (),
        pause_arms: Iterable[str] = (),
        resume_arms: Iterable[str] = (),
        budget: int | EllipsisType | None = ...,
        target: float | EllipsisType | None = ...,
        max_seconds: float | EllipsisType | None = ...,
        max_cost: float | EllipsisType | None = ...,
        max_trials_without_improvement: int | EllipsisType | None = ...,
    ) -> None:
        """Apply several changes atomically.

        A limit is unchanged by default, and None removes it. A finished study continues if no limit
        is reached any more.

        Args:
            add_arms: The arms to add, as for `add_arms`.
            pause_arms: The names of the arms to pause.
            resume_arms: The names of the arms to resume.
            budget: The new budget, as for `set_budget`.
            target: The new target.
            max_seconds: The new time limit, counted from the study's first trial.
            max_cost: The new cost limit, including the costs so far.
            max_trials_without_improvement: The new limit on results without a new best reward.
        """
        limits = {
            "target": target,
            "max_seconds": max_seconds,
            "max_cost": max_cost,
            "max_trials_without_improvement": max_trials_without_improvement,
        }
        request = build_message(
            pb.UpdateStudyRequest,
            study=self.name,
            add_arms=convert_arms("add_arms", add_arms),
            pause_arms=convert_strings("pause_arms", pause_arms),
            resume_arms=convert_strings("resume_arms", resume_arms),
            budget=None if budget is ... else budget,
            no_budget=budget is None or None,
            **{name: value for name, value in limits.items() if value is not ...},
            remove_limits=[name for name, value in limits.items() if value is None],
            request_id=uuid.uuid7().hex,
        )
        await self._connection.call_method("UpdateStudy", request)

    async def _add_arms(self, arms: Arms) -> None:
        """Add arms to the study, skipping those that it already has.

        Args:
            arms: A list of names, or a mapping from name to parameters, as for `create_study`.
        """
        await self._update(add_arms=arms)

    async def _update_search_space(self, arm: str, space: Mapping[str, Any]) -> None:
        """Replace an arm's search space. Earlier results that fit it still inform the sampler.

        Args:
            arm: The name of the arm.
            space: All parameters to sample, by name. Other values add or change constants.

        Raises:
            InvalidArgument: The arm does not exist, or the space is invalid.
        """
        if not isinstance(space, Mapping) or not space:
            raise InvalidArgument(f"space: must be a dict of parameters, not {space!r:.80}")
        request = build_message(
            pb.UpdateStudyRequest,
            study=self.name,
            update_spaces=convert_arms("space", {arm: space}),
            request_id=uuid.uuid7().hex,
        )
        await self._connection.call_method("UpdateStudy", request)

    async def _enqueue_trial(self, arm: str, params: Mapping[str, Any] = frozendict()) -> None:
        """Add a trial that runs next. Enqueuing the same one again adds nothing.

        Args:
            arm: The name of the arm.
            params: Values in the arm's search space. Missing parameters are sampled.

        Raises:
            InvalidArgument: The arm does not exist, or a value is outside its search space.
        """
        request = build_message(
            pb.EnqueueTrialRequest,
            study=self.name,
            arm=arm,
            params_json=encode_json("params", params),
        )
        await self._connection.call_method("EnqueueTrial", request)

    async def _pause_arm(self, name: str) -> None:
        """Stop assigning trials to an arm. Its open trials can still be reported.

        Args:
            name: The name of the arm.
        """
        await self._update(pause_arms=[name])

    async def _resume_arm(self, name: str) -> None:
        """Resume assigning trials to a paused or suspended arm.

        Args:
            name: The name of the arm.
        """
        await self._update(resume_arms=[name])

    async def _set_budget(self, n: int | None) -> None:
        """Set the number of results after which the study is finished.

        Args:
            n: The budget, including the results so far, or None for no limit.

        Raises:
            InvalidArgument: `n` is None, and the policy requires a budget.
        """
        await self._update(budget=n)

    async def _void(self, trial_ids: Iterable[str]) -> None:
        """Invalidate results: refund their budget, and rebuild the policy without them.

        Args:
            trial_ids: The ids of the trials, which stay in the history as `voided`.

        Raises:
            NotFound: One of the trials does not exist.
        """
        trial_ids = convert_strings("trial_ids", trial_ids)
        for chunk in itertools.batched(trial_ids, MAX_TRIALS_PER_CALL, strict=False):
            request = build_message(pb.VoidTrialsRequest, study=self.name, trial_ids=chunk)
            await self._connection.call_method("VoidTrials", request)

    async def _fetch_study_message(self) -> pb.Study:
        request = pb.GetStudyRequest(study=self.name)
        response: pb.GetStudyResponse = await self._connection.call_method("GetStudy", request)
        return response.study

    def _build_trials(self, response: pb.NextArmResponse, is_shared: bool = False) -> list[T]:
        params_json_by_arm = dict(response.params_json)
        return [
            self._trial_type(
                self._connection, self.name, trial, params_json_by_arm.get(trial.arm, ""), is_shared
            )
            for trial in response.trials
        ]


def _compute_deadline(timeout: float | None) -> float:
    return time.monotonic() + _convert_limit("timeout", timeout)


def _convert_limit(field_name: str, value: object) -> float:
    """Return inf for None. A negative limit is valid, and is already reached."""
    if math.isnan(limit := math.inf if value is None else convert_number(field_name, value)):
        raise InvalidArgument(f"{field_name}: must be a number or None, not {limit}")
    return limit


class Study(BaseStudy[Trial]):
    """A handle to a study, obtained from a `Client`. It is thread-safe and picklable.

    Attributes:
        name: The name of the study.
    """

    _trial_type = Trial

    next_arm = make_sync(BaseStudy[Trial]._next_arm)
    next_arms = make_sync(BaseStudy[Trial]._next_arms)
    report = make_sync(BaseStudy[Trial]._report)
    fail = make_sync(BaseStudy[Trial]._fail)
    release = make_sync(BaseStudy[Trial]._release)
    report_many = make_sync(BaseStudy[Trial]._report_many)
    optimize = make_sync(BaseStudy[Trial]._optimize)
    status = make_sync(BaseStudy[Trial]._status)
    history = make_sync_iterator(BaseStudy[Trial]._history)
    list_best_trials = make_sync(BaseStudy[Trial]._list_best_trials)
    render_report = make_sync(BaseStudy[Trial]._render_report)
    watch = make_sync_iterator(BaseStudy[Trial]._watch)
    import_records = make_sync(BaseStudy[Trial]._import_records)
    update = make_sync(BaseStudy[Trial]._update)
    add_arms = make_sync(BaseStudy[Trial]._add_arms)
    update_search_space = make_sync(BaseStudy[Trial]._update_search_space)
    enqueue_trial = make_sync(BaseStudy[Trial]._enqueue_trial)
    pause_arm = make_sync(BaseStudy[Trial]._pause_arm)
    resume_arm = make_sync(BaseStudy[Trial]._resume_arm)
    set_budget = make_sync(BaseStudy[Trial]._set_budget)
    void = make_sync(BaseStudy[Trial]._void)


class AsyncStudy(BaseStudy[AsyncTrial]):
    """The asyncio version of `Study`. Its `optimize` also accepts a coroutine function."""

    _trial_type = AsyncTrial

    next_arm = make_async(BaseStudy[AsyncTrial]._next_arm)
    next_arms = make_async(BaseStudy[AsyncTrial]._next_arms)
    report = make_async(BaseStudy[AsyncTrial]._report)
    fail = make_async(BaseStudy[AsyncTrial]._fail)
    release = make_async(BaseStudy[AsyncTrial]._release)
    report_many = make_async(BaseStudy[AsyncTrial]._report_many)
    optimize = make_async(BaseStudy[AsyncTrial]._optimize)
    status = make_async(BaseStudy[AsyncTrial]._status)
    history = make_async(BaseStudy[AsyncTrial]._history)
    list_best_trials = make_async(BaseStudy[AsyncTrial]._list_best_trials)
    render_report = make_async(BaseStudy[AsyncTrial]._render_report)
    watch = make_async(BaseStudy[AsyncTrial]._watch)
    import_records = make_async(BaseStudy[AsyncTrial]._import_records)
    update = make_async(BaseStudy[AsyncTrial]._update)
    add_arms = make_async(BaseStudy[AsyncTrial]._add_arms)
    update_search_space = make_async(BaseStudy[AsyncTrial]._update_search_space)
    enqueue_trial = make_async(BaseStudy[AsyncTrial]._enqueue_trial)
    pause_arm = make_async(BaseStudy[AsyncTrial]._pause_arm)
    resume_arm = make_async(BaseStudy[AsyncTrial]._resume_arm)
    set_budget = make_async(BaseStudy[AsyncTrial]._set_budget)
    void = make_async(BaseStudy[AsyncTrial]._void)
