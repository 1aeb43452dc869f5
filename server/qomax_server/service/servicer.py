"""One method per RPC, which converts messages and delegates to the reader or the writer."""

import asyncio
from collections.abc import AsyncIterator

from qomax.v1 import qomax_pb2 as pb
from qomax_server.errors import DataLossError, InvalidArgument, NotFound
from qomax_server.service import converters, trial_converters
from qomax_server.service.commands import StudyWriter
from qomax_server.service.queries import StudyReader
from qomax_server.study import limits
from qomax_server.study.best_trials import DEFAULT_BEST_TRIAL_COUNT
from qomax_server.study.enqueuing import EnqueueTrial
from qomax_server.study.imports import ImportedTrial
from qomax_server.study.trial import parse_trial_number
from qomax_server.time_slicing import TimeSlicer, yield_to_calls

_MAX_STUDIES_PER_PAGE = 200
_TRIALS_PER_STEP = 500
_MAX_UNINTERRUPTED_RESULTS = 2000
_MAX_PAGE_BYTES = 3 * 2**20
"""Below the 4 MiB that a gRPC client accepts by default. A page has at least one item."""


class QoMaxServicer:
    def __init__(self, reader: StudyReader, writer: StudyWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def CreateStudy(self, request: pb.CreateStudyRequest) -> pb.CreateStudyResponse:
        # Validating large search spaces on the event loop would delay other studies.
        spec = await asyncio.to_thread(converters.parse_study_spec, request)
        is_created = await self._writer.create_study(request.study, spec)
        study = await self._get_study_proto(request.study)
        return pb.CreateStudyResponse(study=study, created=is_created)

    async def GetStudy(self, request: pb.GetStudyRequest) -> pb.GetStudyResponse:
        return pb.GetStudyResponse(study=await self._get_study_proto(request.study))

    async def ListStudies(self, request: pb.ListStudiesRequest) -> pb.ListStudiesResponse:
        limits.validate_text("page_token", request.page_token)
        names = await self._reader.list_study_names(
            after=request.page_token, limit=_MAX_STUDIES_PER_PAGE
        )
        response = pb.ListStudiesResponse()
        byte_count = 0
        time_slicer = TimeSlicer()
        if len(names) == _MAX_STUDIES_PER_PAGE:
            response.next_page_token = names[-1]
        for name in names:
            await time_slicer.yield_if_due()
            try:
                study = await self._get_study_proto(name)
            except NotFound, DataLossError:  # It was deleted meanwhile, or is corrupt.
                continue
            byte_count += study.ByteSize()
            if byte_count > _MAX_PAGE_BYTES and response.studies:
                response.next_page_token = response.studies[-1].name
                break
            response.studies.append(study)
        return response

    async def UpdateStudy(self, request: pb.UpdateStudyRequest) -> pb.UpdateStudyResponse:
        update = await asyncio.to_thread(converters.parse_update, request)
        await self._writer.update_study(request.study, update)
        return pb.UpdateStudyResponse(study=await self._get_study_proto(request.study))

    async def DeleteStudy(self, request: pb.DeleteStudyRequest) -> pb.DeleteStudyResponse:
        study_id = request.id if request.HasField("id") else None
        await self._writer.delete_study(request.study, study_id)
        return pb.DeleteStudyResponse()

    async def EnqueueTrial(self, request: pb.EnqueueTrialRequest) -> pb.EnqueueTrialResponse:
        command = EnqueueTrial(request.arm, request.params_json)
        return pb.EnqueueTrialResponse(
            added=await self._writer.enqueue_trial(request.study, command)
        )

    async def NextArm(self, request: pb.NextArmRequest) -> pb.NextArmResponse:
        response = pb.NextArmResponse()
        trial_request = converters.parse_trial_request(request)
        assignment = await self._writer.report_and_assign(request.study, (), trial_request)
        converters.write_assignment(response, assignment)
        return response

    async def Report(self, request: pb.ReportRequest) -> pb.ReportResponse:
        trial_request = None
        if request.HasField("next"):
            if request.next.study not in ("", request.study):
                raise InvalidArgument(
                    "next.study: must be empty, or the same as study, "
                    f"not {limits.quote(request.next.study)}"
                )
            trial_request = converters.parse_trial_request(request.next)
        response = pb.ReportResponse()
        results = converters.parse_results(request)
        if len(results) > _MAX_UNINTERRUPTED_RESULTS:
            await yield_to_calls()
        assignment = await self._writer.report_and_assign(request.study, results, trial_request)
        if assignment.warning:
            response.warning = assignment.warning
        if trial_request:
            converters.write_assignment(response.next, assignment)
        return response

    async def RenewLeases(self, request: pb.RenewLeasesRequest) -> pb.RenewLeasesResponse:
        closed_ids = await self._writer.renew_leases(
            request.study, request.trial_ids, converters.parse_lease_seconds(request)
        )
        return pb.RenewLeasesResponse(closed_trial_ids=closed_ids)

    async def ListTrials(self, request: pb.ListTrialsRequest) -> pb.ListTrialsResponse:
        token = request.page_token or request.start_trial_id
        start = parse_trial_number(token) if token else None
        state = trial_converters.parse_state_filter(request.state)
        page = await self._reader.list_trials(request.study, start, state)
        response = pb.ListTrialsResponse()
        next_start = page.next_start
        records = response.trials
        byte_count = 0
        time_slicer = TimeSlicer()
        for index, trial in enumerate(page.trials):
            if not index % _TRIALS_PER_STEP:
                await time_slicer.yield_if_due()
            trial_converters.write_trial(record := records.add(), trial, page.arms)
            byte_count += record.ByteSize()
            if byte_count > _MAX_PAGE_BYTES and len(records) > 1:
                del records[-1]
                next_start = trial.number
                break
        response.next_page_token = "" if next_start is None else str(next_start)
        return response

    async def ListBestTrials(self, request: pb.ListBestTrialsRequest) -> pb.ListBestTrialsResponse:
        count = request.count if request.HasField("count") else DEFAULT_BEST_TRIAL_COUNT
        arm = request.arm if request.HasField("arm") else None
        page = await self._reader.list_best_trials(request.study, count, arm)
        response = pb.ListBestTrialsResponse()
        for trial in page.trials:
            trial_converters.write_trial(response.trials.add(), trial, page.arms)
        return response

    async def RenderReport(self, request: pb.RenderReportRequest) -> pb.RenderReportResponse:
        return pb.RenderReportResponse(html=await self._reader.render_report(request.study))

    async def VoidTrials(self, request: pb.VoidTrialsRequest) -> pb.VoidTrialsResponse:
        await self._writer.void_trials(request.study, request.trial_ids)
        return pb.VoidTrialsResponse()

    async def WatchStudy(
        self, request: pb.WatchStudyRequest
    ) -> AsyncIterator[pb.WatchStudyResponse]:
        study_id = request.id if request.HasField("id") else None
        async for page in self._reader.watch_study(request.study, request.after, study_id):
            yield converters.build_watch_response(page, request.include_outages)

    async def ImportTrials(
        self, requests: AsyncIterator[pb.ImportTrialsRequest]
    ) -> pb.ImportTrialsResponse:
        # `last` is required, because a cancelled stream is indistinguishable from a complete one.
        truncation_error = InvalidArgument(
            "last: the stream ended before it was set; nothing was imported"
        )
        if (first_request := await anext(requests, None)) is None:
            raise truncation_error

        async def parse_chunks() -> AsyncIterator[list[ImportedTrial]]:
            request: pb.ImportTrialsRequest | None = first_request
            while request is not None:
                if request.study != first_request.study:
                    raise InvalidArgument("study: must be the same in every part of an import")
                limits.validate_at_most(
                    "trials", len(request.trials), limits.MAX_TRIALS_PER_CALL, "trials"
                )
                yield list(map(trial_converters.parse_imported_trial, request.trials))
                if request.last:
                    return
                request = await anext(requests, None)
            raise truncation_error

        progress = await self._writer.import_trials(first_request.study, parse_chunks())
        return pb.ImportTrialsResponse(
            imported=len(progress.trial_numbers),
            skipped=progress.skipped_count,
            failed=sum(totals.failed for totals in progress.totals_by_arm.values()),
        )

    async def _get_study_proto(self, name: str) -> pb.Study:
        return await converters.build_study_proto(await self._reader.get_status(name))
