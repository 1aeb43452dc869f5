"""Record the snapshot layout of every policy in `snapshot_layout.json`.

Run `python -m tests.compatibility.snapshot_layout` after incrementing `SNAPSHOT_VERSION` or adding
a policy.
"""

import json
from pathlib import Path

from msgspec import inspect

from qomax_server.policies import POLICIES
from qomax_server.store.codec import snapshots

LAYOUT_PATH = Path(__file__).with_suffix(".json")
UPDATE_COMMAND = "python -m tests.compatibility.snapshot_layout"


def describe_type(info):
    """Return field names and types as JSON. Class names and constraints are not stored."""
    match info:
        case inspect.Metadata():
            return describe_type(info.type)
        case inspect.StructType(array_like=True):
            fields = [f"{field.name}: {describe_type(field.type)}" for field in info.fields]
            return f"array({', '.join(fields)})"
        case inspect.StructType() | inspect.DataclassType() | inspect.TypedDictType():
            fields = {field.encode_name: describe_type(field.type) for field in info.fields}
            return dict(sorted(fields.items()))
        case inspect.NamedTupleType():
            return f"tuple{[(field.name, describe_type(field.type)) for field in info.fields]}"
        case inspect.LiteralType():
            return f"literal{list(info.values)}"
        case inspect.EnumType():
            return f"enum{[member.value for member in info.cls]}"
        case inspect.UnionType():
            return " | ".join(str(describe_type(member)) for member in info.types)
        case inspect.TupleType():
            parameters = info.item_types
        case inspect.CollectionType():
            parameters = [info.item_type]
        case _ if hasattr(info, "key_type"):
            parameters = [info.key_type, info.value_type]
        case _:
            parameters = []
    name = type(info).__name__.removesuffix("Type").lower()
    arguments = ", ".join(str(describe_type(parameter)) for parameter in parameters)
    return f"{name}[{arguments}]" if parameters else name


def describe_layouts():
    types = {"(all policies)": snapshots._StoredPolicyState}
    types |= {name: entry.policy_type for name, entry in POLICIES.items()}
    layouts = {name: describe_type(inspect.type_info(struct)) for name, struct in types.items()}
    return {"snapshot_version": snapshots.SNAPSHOT_VERSION, "layouts": layouts}


def check_version_increment(recorded, current):
    """Raise `AssertionError` if a recorded layout changed and the version did not increase."""
    changed_names = [
        name
        for name, layout in recorded["layouts"].items()
        if current["layouts"].get(name, layout) != layout
    ]
    if changed_names and current["snapshot_version"] <= recorded["snapshot_version"]:
        raise AssertionError(
            f"The snapshot layout of {', '.join(changed_names)} changed. Set SNAPSHOT_VERSION to "
            f"{recorded['snapshot_version'] + 1} in server/qomax_server/store/codec/snapshots.py, "
            f"then run: {UPDATE_COMMAND}"
        )


def read_recorded_layouts():
    return json.loads(LAYOUT_PATH.read_text())


if __name__ == "__main__":
    current_layouts = describe_layouts()
    check_version_increment(read_recorded_layouts(), current_layouts)
    LAYOUT_PATH.write_text(json.dumps(current_layouts, indent=2) + "\n")
