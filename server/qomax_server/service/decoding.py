"""Decode request bytes. gRPC's own deserializer would return UNKNOWN for a malformed request."""

import io
from collections.abc import Callable
from typing import Any

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message

from qomax.v1 import qomax_pb2 as pb
from qomax_server.errors import InvalidArgument
from qomax_server.study import limits

# A 2-byte entry decodes to about 100 bytes, so the entries of larger requests are counted first.
_MAX_UNCHECKED_BYTES = 2**20
_MAX_ENTRY_COUNT = 4 * max(limits.MAX_ARM_COUNT, limits.MAX_TRIALS_PER_CALL)
_MAX_CALLS_PER_MESSAGE = 256
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZE_BY_WIRE_TYPE = frozendict({1: 8, 5: 4})


def create_request_decoder(method: MethodDescriptor) -> Callable[[bytes], Any]:
    message_type = getattr(pb, method.input_type.name)
    has_study_field = "study" in method.input_type.fields_by_name

    def decode_request(data: bytes) -> Any:
        if len(data) > _MAX_UNCHECKED_BYTES and _has_too_many_entries(data):
            raise InvalidArgument(
                f"the request has over {_MAX_ENTRY_COUNT:,} entries; send at most "
                f"{limits.MAX_TRIALS_PER_CALL:,} trials or {limits.MAX_ARM_COUNT:,} arms in a call"
            )
        request = _decode_message(message_type, data)
        if has_study_field:
            limits.validate_name("study", request.study)
        return request

    return decode_request


def decode_work_request(data: bytes) -> pb.WorkRequest:
    if len(data) > _MAX_UNCHECKED_BYTES:
        raise InvalidArgument(f"call: {len(data):,} bytes is over 1 MiB, so send it with Report")
    request = _decode_message(pb.WorkRequest, data)
    if calls := request.concurrent_calls:
        limits.validate_at_most("concurrent_calls", len(calls), _MAX_CALLS_PER_MESSAGE, "calls")
        if request.HasField("call"):
            raise InvalidArgument("concurrent_calls: cannot be set with next_arm or report")
    return request


def _decode_message[M: Message](message_type: type[M], data: bytes) -> M:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise InvalidArgument(f"the request is not a valid {message_type.__name__}") from None


def _has_too_many_entries(data: bytes) -> bool:
    stream = io.BytesIO(data)
    for _ in range(_MAX_ENTRY_COUNT):
        wire_type = _read_varint(stream) & 7
        if wire_type == _VARINT:
            _read_varint(stream)
        elif wire_type == _LENGTH_DELIMITED:
            stream.seek(min(_read_varint(stream), len(data)), io.SEEK_CUR)
        else:
            stream.seek(_FIXED_SIZE_BY_WIRE_TYPE.get(wire_type, 0), io.SEEK_CUR)
        if stream.tell() >= len(data):
            return False
    return True


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(stream.read(1))
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value
