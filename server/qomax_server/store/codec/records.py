"""The stored form of a commit's journal records."""

from collections.abc import Sequence

from msgspec import msgpack

from qomax_server.store.codec.blobs import decode_blob, encode_blob
from qomax_server.study.journal import JournalRecord

_decode_records = msgpack.Decoder(list[JournalRecord]).decode


def encode_records(records: Sequence[JournalRecord]) -> bytes:
    return encode_blob(records)


def decode_records(blob: bytes) -> list[JournalRecord]:
    return decode_blob(_decode_records, blob)
