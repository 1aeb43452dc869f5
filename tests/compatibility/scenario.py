"""The studies in the version-1 fixtures, and the calls that read and continue them.

`generate_fixtures` makes these calls on the release and records the responses. The tests make the
same calls on the current server. A change to any call therefore requires new fixtures.
"""

import hashlib
import json
import math
import re

from google.protobuf.message import Message

from qomax.v1 import qomax_pb2 as pb

LEASE_SECONDS = 366 * 86_400
WORKER = "fixture-worker"

SCALE_BY_ARM = frozendict({"svm": 1, "forêt 森": 1.3, "=1+1": 0.8, "late": 1.2})
INITIAL_ARMS = (
    pb.Arm(name="svm", params_json='{"C": 10, "kernel": ["rbf", null]}'),
    pb.Arm(name="forêt 森"),
    pb.Arm(name="=1+1", params_json="[1.5]"),
)
ADDED_ARM = pb.Arm(name="late", params_json='{"depth": 3}')
PAUSED_ARM = "=1+1"

POLICY_STUDIES = frozendict(
    {
        "qomax-sda": {"policy_options_json": '{"q": 0.75, "gamma": 0.5}', "target": 1e9},
        "tail-rank": {"direction": pb.DIRECTION_MINIMIZE, "budget": 500, "target": -1e9},
        "qomax-etc": {"policy_options_json": '{"q": 0.9}', "budget": 2200},
        "extreme-hunter": {"policy_options_json": '{"steps": 20}', "budget": 2300},
        "extreme-etc": {"budget": 2200},
        "max-median": {"direction": pb.DIRECTION_MINIMIZE},
        "threshold-ascent": {"policy_options_json": '{"s": 12, "delta": 0.2}', "budget": 500},
        "max-ucb": {"policy_options_json": '{"alpha": 0.3}', "direction": pb.DIRECTION_MINIMIZE},
        "round-robin": {"budget": 200},
    }
)
"""One study per policy, named after it. Each has every kind of trial, import and update."""

OTHER_STUDIES = frozendict(
    {
        "time-cost": {"policy": "tail-rank", "policy_options_json": '{"cost": "time"}'},
        "budget-reached": {"budget": 12},
        "target-reached": {"direction": pb.DIRECTION_MINIMIZE, "target": -5},
        "files": {},
        "empty": {},
    }
)
DELETED_STUDY = "deleted"
EXPORTED_STUDY = "round-robin"

RESULT_FILES = frozendict(
    {
        "comma.csv": b'arm,reward,note\nsvm,0.5,"a, b"\nSVM,,crashed\nsvm,1e-3,"two\nlines"\n',
        "semicolon.csv": "\ufeffarm;reward;seconds\r\nforêt 森;1,25;2,5\r\nsvm;0,75;3\r\n".encode(),
        "lines.jsonl": (
            b'{"arm": "svm", "reward": 2, "tags": ["x"]}\n{"arm": "svm", "reward": 2.5}\n'
        ),
    }
)
"""The study `files` imported these. They have no ids, so their keys are digests of their rows."""


def build_create_request(name):
    settings = OTHER_STUDIES.get(name, {})
    if name in POLICY_STUDIES:
        settings = {"policy": name} | POLICY_STUDIES[name]
    return pb.CreateStudyRequest(study=name, arms=INITIAL_ARMS, seed=7, **settings)


def build_update_request(name):
    """Return an update whose request id each policy study has stored. Its pause was reverted."""
    return pb.UpdateStudyRequest(
        study=name, add_arms=[ADDED_ARM], pause_arms=["svm"], request_id="stored-update"
    )


def compute_reward(trial):
    """Return a heavy-tailed reward. It uses no function whose result depends on the platform."""
    uniform = int.from_bytes(hashlib.sha256(str(trial.seed).encode()).digest()[:2]) / 2**16
    return round(SCALE_BY_ARM[trial.arm] / (uniform + 0.01), 2)


def request_trials(stub, name, count=1, lease_seconds=LEASE_SECONDS, **fields):
    request = pb.NextArmRequest(
        study=name, count=count, lease_seconds=lease_seconds, worker=WORKER, **fields
    )
    return stub.NextArm(request)


def report_rewards(stub, name, trials):
    results = [pb.Result(trial_id=trial.id, reward=compute_reward(trial)) for trial in trials]
    if results:
        stub.Report(pb.ReportRequest(study=name, results=results))


def run_trials(stub, name, counts):
    """Request and report `count` trials for each of `counts`. Return their arms and seeds."""
    decisions = []
    for count in counts:
        trials = request_trials(stub, name, count).trials
        report_rewards(stub, name, trials)
        decisions += [[trial.arm, trial.seed] for trial in trials]
    return decisions


def import_trials(stub, name, prefix, *, last=True, indexes=(0, 1, 2, 3, 4, 5)):
    """Import five results and a failure, whose ids start with `prefix`."""
    records = [
        pb.TrialRecord(
            id=f"{prefix}-{index}",
            arm=INITIAL_ARMS[index % 3].name,
            seed=index or None,
            state=pb.TRIAL_STATE_COMPLETED if index else pb.TRIAL_STATE_FAILED,
            reward=index * 1.5 or None,
            reason="" if index else "imported failure",
            metadata_json='{"source": "archive"}',
            worker="importer",
            started=1_700_000_000 + index,
            finished=1_700_000_000.5 + 3 * index,
        )
        for index in indexes
    ]
    return stub.ImportTrials(iter([pb.ImportTrialsRequest(study=name, trials=records, last=last)]))


def list_trials(stub, name, state=None):
    request = pb.ListTrialsRequest(study=name, state=state)
    records = []
    while True:
        page = stub.ListTrials(request)
        records += page.trials
        if not page.next_page_token:
            return records
        request.page_token = page.next_page_token


def list_events(stub, name):
    """Return the stored events. They fit in the first message of the stream."""
    stream = stub.WatchStudy(pb.WatchStudyRequest(study=name))
    events = next(stream).events
    stream.cancel()
    return events


def get_status(stub, name):
    return stub.GetStudy(pb.GetStudyRequest(study=name)).study


def read_studies(stub):
    """Return the status, history and events of every study, by name."""
    return {
        study.name: {
            "status": convert_to_json(study),
            "history": convert_to_json(list_trials(stub, study.name)),
            "events": convert_to_json(list_events(stub, study.name)),
        }
        for study in stub.ListStudies(pb.ListStudiesRequest()).studies
    }


def continue_study(stub, name):
    """Use the study further. Return the responses by step, without times or new random ids."""
    stored_ids = {record.id for record in list_trials(stub, name)}
    responses = {"join": stub.CreateStudy(build_create_request(name))}
    if name in POLICY_STUDIES:
        responses |= _continue_policy_study(stub, name)
    elif name == "time-cost":
        # A report would make later decisions depend on the speed of this machine.
        responses["decisions"] = request_trials(stub, name, 60)
    else:
        responses["first request"] = request_trials(stub, name)
        stub.UpdateStudy(pb.UpdateStudyRequest(study=name, budget=40))
        responses["decisions"] = run_trials(stub, name, [1, 1, 8])
    responses["final status"] = get_status(stub, name)
    responses["final events"] = list_events(stub, name)
    return _remove_nondeterminism(convert_to_json(responses), stored_ids)


def _continue_policy_study(stub, name):
    open_trials = list_trials(stub, name, pb.TRIAL_STATE_OPEN)
    renewal = pb.RenewLeasesRequest(study=name, trial_ids=[trial.id for trial in open_trials])
    responses = {
        "renewal": stub.RenewLeases(renewal),
        "repeated request id": request_trials(stub, name, 3, request_id="stored-request"),
        "repeated update": stub.UpdateStudy(build_update_request(name)),
        "open key": request_trials(stub, name, key="open-key"),
        "released key": request_trials(stub, name, key="released-key"),
        "completed key": request_trials(stub, name, key="completed-key"),
    }
    report_rewards(stub, name, list_trials(stub, name, pb.TRIAL_STATE_OPEN))
    report_rewards(stub, name, list_trials(stub, name, pb.TRIAL_STATE_EXPIRED)[:1])
    responses["decisions"] = run_trials(stub, name, [1] * 12 + [7] * 4)

    # Result 1 is voided. The release skipped such a result, whereas it is now imported again.
    unvoided_indexes = 0, 2, 2, 3, 4, 5
    responses["repeated import"] = import_trials(stub, name, "published", indexes=unvoided_indexes)
    responses["abandoned import"] = import_trials(stub, name, "abandoned")
    stub.VoidTrials(pb.VoidTrialsRequest(study=name, trial_ids=[get_status(stub, name).best.id]))
    stub.UpdateStudy(pb.UpdateStudyRequest(study=name, resume_arms=[PAUSED_ARM]))
    # The explore-then-commit policies need a large request to complete their exploration.
    counts = [1800 if name.endswith("-etc") else 100, 1, 1, *[75] * 8]
    responses["decisions after a rebuild"] = run_trials(stub, name, counts)
    return responses


def convert_to_json(value):
    """Convert protobuf messages to dicts that have every field, with None if it is unset."""
    if isinstance(value, Message):
        return {field.name: _convert_field(value, field) for field in value.DESCRIPTOR.fields}
    if isinstance(value, dict):
        return {key: convert_to_json(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str | int | float):
        return value
    return [convert_to_json(item) for item in value]


def _convert_field(message, field):
    value = getattr(message, field.name)
    if field.has_presence and not message.HasField(field.name):
        return None
    if field.name == "policy_options_json":
        return json.loads(value)  # As a dict, so that a policy can gain an option.
    if field.message_type and field.message_type.GetOptions().map_entry:
        return sorted(map(list, value.items()))
    return convert_to_json(value)


def _remove_nondeterminism(value, stored_ids):
    if isinstance(value, dict):
        return {
            key: _remove_nondeterminism(item, stored_ids)
            for key, item in value.items()
            if not (key in ("time", "started", "finished", "seconds") and type(item) is float)
        }
    if isinstance(value, list):
        return [_remove_nondeterminism(item, stored_ids) for item in value]
    if isinstance(value, str) and value not in stored_ids:
        return re.sub(r"^(\d+)-[0-9a-f]{12}$", r"\1-new", value)
    return value
