"""The client side of `ImportTrials`: records are converted while earlier ones are being stored."""

from collections.abc import Iterable, Iterator

from qomax._connection import Connection
from qomax._converters import build_message, encode_json, encode_metadata, format_reason
from qomax.errors import InvalidArgument
from qomax.records import Record
from qomax.v1 import qomax_pb2 as pb

_MAX_CHUNK_TRIAL_COUNT = 2000
_MAX_CHUNK_TEXT_LENGTH = 2**20
_CODE_BY_IMPORTABLE_STATE = frozendict(
    completed=pb.TRIAL_STATE_COMPLETED, failed=pb.TRIAL_STATE_FAILED
)


async def send_import(
    connection: Connection, study_name: str, records: Iterable[Record]
) -> pb.ImportTrialsResponse:
    """Import the completed and failed `records` atomically, and return the server's counts."""
    # A retry iterates over the records again.
    records = list(records) if isinstance(records, Iterator) else records
    conversion_errors: list[Exception] = []

    def generate_requests() -> Iterator[pb.ImportTrialsRequest]:
        try:
            yield from _generate_chunks(study_name, records)
        except Exception as error:
            # gRPC would discard the exception. The server rejects the truncated stream.
            conversion_errors.append(error)

    try:
        response: pb.ImportTrialsResponse = await connection.call_method(
            "ImportTrials", generate_requests
        )
    except InvalidArgument:
        if conversion_errors:
            raise conversion_errors[0] from None
        raise
    return response


def _generate_chunks(
    study_name: str, records: Iterable[Record]
) -> Iterator[pb.ImportTrialsRequest]:
    """Yield the requests of one import. The final one has `last` set."""
    request = pb.ImportTrialsRequest(study=study_name)
    messages = request.trials
    text_length = 0
    for record in records:
        if (state := _CODE_BY_IMPORTABLE_STATE.get(record.state)) is None:
            continue
        fields = {
            "id": record.id,
            "arm": record.arm,
            "state": state,
            "reward": record.reward,
            "seed": record.seed,
            "worker": record.worker,
            "started": record.started.timestamp(),
            "finished": record.finished.timestamp() if record.finished else None,
        }
        # Each field has a cost even if it is empty, and these usually are.
        if record.cost is not None:
            fields["cost"] = record.cost
        if record.source_id:
            fields["source_id"] = record.source_id
        if record.metadata != {}:
            fields["metadata_json"] = text = encode_metadata(record.metadata)
            text_length += len(text)
        if record.params not in ({}, None):
            fields["params_json"] = text = encode_json("params", record.params)
            text_length += len(text)
        if record.reason:
            fields["reason"] = text = format_reason(record.reason)
            text_length += len(text)
        try:
            messages.add(**fields)
        except TypeError, ValueError:
            build_message(pb.TrialRecord, **fields)  # Raises an error that names the field.
            raise
        if len(messages) == _MAX_CHUNK_TRIAL_COUNT or text_length > _MAX_CHUNK_TEXT_LENGTH:
            yield request
            request = pb.ImportTrialsRequest(study=study_name)
            messages = request.trials
            text_length = 0
    request.last = True
    yield request
