"""The format of every stored blob. All are MessagePack.

The attribute names of the `_Stored*` structs are the stored keys: never rename them. Types that are
stored as arrays are pinned by `blobs.ARRAY_LAYOUTS`. See CONTRIBUTING.md before changing either.
"""

from qomax_server.store.codec.records import decode_records, encode_records
from qomax_server.store.codec.settings import decode_settings, encode_settings
from qomax_server.store.codec.snapshots import (
    Snapshot,
    decode_policy_state,
    decode_snapshot,
    encode_policy_state,
    encode_snapshot,
)
from qomax_server.store.codec.summaries import (
    ArmTable,
    cancel_import,
    decode_arm_table,
    decode_summary,
    encode_arm_table,
    encode_summary,
    shift_first_trial_time,
    start_epoch,
)

__all__ = [
    "ArmTable",
    "Snapshot",
    "cancel_import",
    "decode_arm_table",
    "decode_policy_state",
    "decode_records",
    "decode_settings",
    "decode_snapshot",
    "decode_summary",
    "encode_arm_table",
    "encode_policy_state",
    "encode_records",
    "encode_settings",
    "encode_snapshot",
    "encode_summary",
    "shift_first_trial_time",
    "start_epoch",
]
