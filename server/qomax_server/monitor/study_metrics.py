"""Prometheus metrics of studies, read from their committed summaries at scrape time.

This module formats the samples itself, and yields between studies. prometheus-client would block
the event loop for 1 s per 1,000 studies of 10 arms.
"""

import time
from collections import Counter
from itertools import batched

from qomax_server.monitor.limit_usage import measure_limits
from qomax_server.store import Store, studies
from qomax_server.store.studies import StoredStudy
from qomax_server.time_slicing import TimeSlicer

MAX_STUDY_COUNT = 10_000
MAX_ARM_COUNT = 20_000
_SAMPLES_PER_CHUNK = 2000

_HELP_BY_METRIC = frozendict(
    qomax_rounds_total="Rounds started by the policy",
    qomax_leader_changes_total="Changes of the leader arm",
    qomax_policy_stored_values="Rewards stored by the policy",
    qomax_policy_queued_values="Rewards queued for a later round",
    qomax_study_finished="1 if a limit or the target is reached, otherwise 0",
    qomax_finish_reason="1 for the limit that finished the study, otherwise absent",
    qomax_limit="Value of each limit that is set, including the target",
    qomax_limit_used="Used amount of each limit that is set, except for the target",
    qomax_cost_total="Reported cost of all but imported trials",
    qomax_arm_cost_total="Reported cost of the arm's trials, including imported ones",
    qomax_study_updated_timestamp_seconds="Unix time of the last trial start, end or study update",
    qomax_trial_seconds_total="Total trial duration in seconds, from assignment to result",
    qomax_results="Completed and failed trials, excluding voided ones",
    qomax_outages="Outages in progress, by scope",
    qomax_arm_outage="1 during an outage of the arm, otherwise absent",
    qomax_duels_total="Duels, by challenger and outcome",
    qomax_trials_total="Trials that have entered each state",
    qomax_open_trials="Trials currently leased to workers",
    qomax_leader="1 if the arm is the leader, otherwise 0",
    qomax_arm_qomax="QoMax estimate of the arm's upper tail",
    qomax_best_reward="Best reward of the arm",
    qomax_omitted_studies="Studies with series omitted because of the series limit",
)
# Names cannot contain line breaks, so these are the only characters to escape.
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\""})

type _SamplesByMetric = dict[str, list[str]]
"""Each sample is the text after the metric name: the labels and the value."""


async def render_study_metrics(store: Store) -> list[bytes]:
    """Return chunks of Prometheus text. The series limit favors recently updated studies."""
    async with store.open_reader() as db:
        names = await studies.list_study_names_by_activity(db)
    samples: _SamplesByMetric = {metric: [] for metric in _HELP_BY_METRIC}
    time_slicer = TimeSlicer()
    remaining_arm_count = MAX_ARM_COUNT
    omitted_study_count = len(names[MAX_STUDY_COUNT:])
    async for stored in studies.iterate_studies(store, names[:MAX_STUDY_COUNT]):
        study_label = f'study="{stored.name.translate(_LABEL_ESCAPES)}"'
        _add_study_samples(samples, study_label, stored)
        arm_count = len(stored.settings.arms)
        if arm_count > remaining_arm_count:
            omitted_study_count += 1
        else:
            remaining_arm_count -= arm_count
            outage_arms = {outage.arm for outage in stored.summary.outage_state.outages}
            for arm in range(arm_count):
                _add_arm_samples(samples, study_label, stored, arm, has_outage=arm in outage_arms)
                await time_slicer.yield_if_due()
        await time_slicer.yield_if_due()
    samples["qomax_omitted_studies"].append(f" {omitted_study_count}")

    chunks = []
    for metric, help_text in _HELP_BY_METRIC.items():
        metric_type = "counter" if metric.endswith("_total") else "gauge"
        chunks.append(f"# HELP {metric} {help_text}\n# TYPE {metric} {metric_type}\n".encode())
        for chunk_samples in batched(samples.pop(metric), _SAMPLES_PER_CHUNK, strict=False):
            chunks.append("".join([f"{metric}{sample}\n" for sample in chunk_samples]).encode())
            await time_slicer.yield_if_due()
    return chunks


def _add_study_samples(samples: _SamplesByMetric, label: str, stored: StoredStudy) -> None:
    stats = stored.policy_stats
    is_finished = stored.summary.is_finished(stored.settings)
    trial_seconds = sum([totals.seconds for totals in stored.summary.arms])
    samples["qomax_rounds_total"].append(f"{{{label}}} {stats.counters.rounds}")
    samples["qomax_leader_changes_total"].append(f"{{{label}}} {stats.counters.leader_changes}")
    samples["qomax_policy_stored_values"].append(f"{{{label}}} {stats.stored_value_count}")
    samples["qomax_policy_queued_values"].append(f"{{{label}}} {stats.queued_value_count}")
    samples["qomax_study_finished"].append(f"{{{label}}} {is_finished:d}")
    samples["qomax_study_updated_timestamp_seconds"].append(f"{{{label}}} {stored.updated:.3f}")
    _add_limit_samples(samples, label, stored)
    samples["qomax_trial_seconds_total"].append(f"{{{label}}} {trial_seconds}")
    result_count = sum([totals.completed + totals.failed for totals in stored.summary.arms])
    samples["qomax_results"].append(f"{{{label}}} {result_count}")
    # Hosts are not labels, because workers choose their names and could create unlimited series.
    count_by_scope = Counter(
        "arm" if outage.arm is not None else "study" if outage.host is None else "host"
        for outage in stored.summary.outage_state.outages
    )
    samples["qomax_outages"] += [
        f'{{{label},scope="{scope}"}} {count_by_scope[scope]}' for scope in ("study", "arm", "host")
    ]


def _add_limit_samples(samples: _SamplesByMetric, label: str, stored: StoredStudy) -> None:
    for name, (used, limit) in measure_limits(stored, time.time()).items():
        samples["qomax_limit"].append(f'{{{label},limit="{name}"}} {limit}')
        samples["qomax_limit_used"].append(f'{{{label},limit="{name}"}} {used}')
    if (target := stored.settings.target) is not None:
        samples["qomax_limit"].append(f'{{{label},limit="target"}} {target}')
    if reason := stored.summary.get_finish_reason(stored.settings):
        samples["qomax_finish_reason"].append(f'{{{label},reason="{reason}"}} 1')
    samples["qomax_cost_total"].append(f"{{{label}}} {stored.summary.cost_used}")


def _add_arm_samples(
    samples: _SamplesByMetric, study_label: str, stored: StoredStudy, arm: int, *, has_outage: bool
) -> None:
    settings = stored.settings
    totals = stored.summary.arms[arm]
    stats = stored.policy_stats
    labels = f'{study_label},arm="{settings.arms[arm].name.translate(_LABEL_ESCAPES)}"'
    if settings.policy == "qomax-sda":
        duels = stats.counters.duels[arm]
        samples["qomax_duels_total"] += [
            f'{{{labels},outcome="won"}} {duels.won}',
            f'{{{labels},outcome="tied"}} {duels.tied}',
            f'{{{labels},outcome="lost"}} {duels.lost}',
            f'{{{labels},outcome="forced"}} {duels.forced}',
        ]
    samples["qomax_trials_total"] += [
        f'{{{labels},state="{state}"}} {count}'
        for state, count in totals.count_transitions().items()
    ]
    samples["qomax_open_trials"].append(f"{{{labels}}} {totals.open}")
    samples["qomax_leader"].append(f"{{{labels}}} {arm == stats.leader:d}")
    if totals.has_reported_cost:
        samples["qomax_arm_cost_total"].append(f"{{{labels}}} {totals.cost}")
    if has_outage:
        samples["qomax_arm_outage"].append(f"{{{labels}}} 1")
    if (best_reward := settings.convert_to_reward(totals.best_score)) is not None:
        samples["qomax_best_reward"].append(f"{{{labels}}} {best_reward}")
    if stats.qomax and (qomax := settings.convert_to_reward(stats.qomax[arm])) is not None:
        samples["qomax_arm_qomax"].append(f"{{{labels}}} {qomax}")
