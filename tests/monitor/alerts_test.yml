# For `promtool test rules`. Each alert has cases that fire and boundary cases that must not.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: QomaxServerDown fires for an outage but not for a restart
    interval: 1m
    input_series:
      - {series: 'up{job="qomax", instance="a"}', values: 1 0 0 0}
      - {series: 'up{job="qomax", instance="b"}', values: 1 1 0 1}
    alert_rule_test:
      - eval_time: 2m
        alertname: QomaxServerDown
        exp_alerts:
          - exp_labels: {job: qomax, instance: a, severity: critical}
            exp_annotations: {summary: Prometheus cannot scrape a.}

  - name: QomaxServerDown fires when there is no scrape target
    interval: 1m
    alert_rule_test:
      - eval_time: 2m
        alertname: QomaxServerDown
        exp_alerts:
          - exp_labels: {job: qomax, severity: critical}
            exp_annotations: {summary: Prometheus cannot scrape any qomax server.}

  - name: QomaxStoreErrors fires only for errors in the last 5 minutes
    interval: 1m
    input_series:
      - {series: 'qomax_store_errors_total{instance="a"}', values: 0 0 3x10}
      - {series: 'qomax_store_errors_total{instance="restarted"}', values: 7 7 0x10}
    alert_rule_test:
      - eval_time: 3m
        alertname: QomaxStoreErrors
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: a has store errors. See its log for the cause.}
      - {eval_time: 10m, alertname: QomaxStoreErrors}

  - name: QomaxStudiesOmitted fires after 15 minutes above the series limit
    interval: 1m
    input_series:
      - {series: 'qomax_omitted_studies{instance="a"}', values: 0x20 4x20}
      - {series: 'qomax_omitted_studies{instance="b"}', values: 0x20 4x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: QomaxStudiesOmitted}
      - eval_time: 40m
        alertname: QomaxStudiesOmitted
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: "4 studies exceed the series limit, and have no alerts."}

  - name: QomaxStudyStalled fires for an idle study but not for a finished or unstarted one
    interval: 5m
    input_series:
      - {series: 'qomax_study_updated_timestamp_seconds{study="idle"}', values: 0x300}
      - {series: 'qomax_study_finished{study="idle"}', values: 0x300}
      - {series: 'qomax_open_trials{study="idle"}', values: 0x300}
      - {series: 'qomax_trials_total{study="idle", state="open"}', values: 9x300}
      - {series: 'qomax_study_updated_timestamp_seconds{study="finished"}', values: 0x20}
      - {series: 'qomax_study_finished{study="finished"}', values: 1x20}
      - {series: 'qomax_open_trials{study="finished"}', values: 0x20}
      - {series: 'qomax_trials_total{study="finished", state="open"}', values: 9x20}
      - {series: 'qomax_study_updated_timestamp_seconds{study="new"}', values: 0x20}
      - {series: 'qomax_study_finished{study="new"}', values: 0x20}
      - {series: 'qomax_open_trials{study="new"}', values: 0x20}
      - {series: 'qomax_trials_total{study="new", state="open"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 25m, alertname: QomaxStudyStalled}
      - eval_time: 35m
        alertname: QomaxStudyStalled
        exp_alerts:
          - exp_labels: {study: idle, severity: warning}
            exp_annotations: {summary: "idle is unfinished, and has been idle for 35m 0s."}
      - {eval_time: 24h5m, alertname: QomaxStudyStalled}

  - name: QomaxStudyStalled fires with open trials only after 10 times the mean trial duration
    interval: 5m
    input_series:
      - {series: 'qomax_study_updated_timestamp_seconds{study="hung"}', values: 0x30}
      - {series: 'qomax_study_finished{study="hung"}', values: 0x30}
      - {series: 'qomax_open_trials{study="hung"}', values: 1x30}
      - {series: 'qomax_trials_total{study="hung", state="open"}', values: 6x30}
      - {series: 'qomax_trials_total{study="hung", state="completed", instance="a"}', values: 5x30}
      - {series: 'qomax_trials_total{study="hung", state="completed", instance="b"}', values: 5x30}
      - {series: 'qomax_trial_seconds_total{study="hung"}', values: 3000x30}
      - {series: 'qomax_results{study="hung", instance="a"}', values: 5x30}
      - {series: 'qomax_results{study="hung", instance="b"}', values: 5x30}
      # The first trial after an outage, whose 60 failures were voided.
      - {series: 'qomax_study_updated_timestamp_seconds{study="fixed"}', values: 0x30}
      - {series: 'qomax_study_finished{study="fixed"}', values: 0x30}
      - {series: 'qomax_open_trials{study="fixed"}', values: 1x30}
      - {series: 'qomax_trials_total{study="fixed", state="open"}', values: 61x30}
      - {series: 'qomax_trials_total{study="fixed", state="failed"}', values: 60x30}
      - {series: 'qomax_trial_seconds_total{study="fixed"}', values: 3x30}
      - {series: 'qomax_results{study="fixed"}', values: 0x30}
      - {series: 'qomax_results{study="first"}', values: 0x30}
      - {series: 'qomax_study_updated_timestamp_seconds{study="first"}', values: 0x30}
      - {series: 'qomax_study_finished{study="first"}', values: 0x30}
      - {series: 'qomax_open_trials{study="first"}', values: 1x30}
      - {series: 'qomax_trials_total{study="first", state="open"}', values: 1x30}
      - {series: 'qomax_trials_total{study="first", state="completed"}', values: 0x30}
      - {series: 'qomax_trial_seconds_total{study="first"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 95m, alertname: QomaxStudyStalled}
      - eval_time: 105m
        alertname: QomaxStudyStalled
        exp_alerts:
          - exp_labels: {study: hung, severity: warning}
            exp_annotations: {summary: "hung is unfinished, and has been idle for 1h 45m 0s."}

  - name: QomaxOutage fires after 5 minutes, unless the study is finished or abandoned
    interval: 1m
    input_series:
      - {series: 'qomax_outages{study="s", scope="host", instance="a"}', values: 2x10 0x5}
      - {series: 'qomax_outages{study="s", scope="host", instance="b"}', values: 2x10 0x5}
      - {series: 'qomax_outages{study="s", scope="study"}', values: 1x3 0x12}
      - {series: 'qomax_study_finished{study="s"}', values: 0x15}
      - {series: 'qomax_study_updated_timestamp_seconds{study="s"}', values: 0+60x15}
      - {series: 'qomax_outages{study="finished", scope="arm"}', values: 1x15}
      - {series: 'qomax_study_finished{study="finished"}', values: 1x15}
      - {series: 'qomax_study_updated_timestamp_seconds{study="finished"}', values: 0x15}
      - {series: 'qomax_outages{study="abandoned", scope="study"}', values: 1x15}
      - {series: 'qomax_study_finished{study="abandoned"}', values: 0x15}
      - {series: 'qomax_study_updated_timestamp_seconds{study="abandoned"}', values: -90000x15}
    alert_rule_test:
      - {eval_time: 4m, alertname: QomaxOutage}
      - eval_time: 6m
        alertname: QomaxOutage
        exp_alerts:
          - exp_labels: {study: s, scope: host, severity: warning}
            exp_annotations:
              summary: s has an outage with scope host. `qomax status` shows the reason.
      - {eval_time: 12m, alertname: QomaxOutage}

  - name: QomaxTrialsLost counts failures before the first scrape, and deduplicates replicas
    interval: 1m
    input_series:
      - {series: 'qomax_study_updated_timestamp_seconds{study="failing"}', values: 0x70}
      - {series: 'qomax_trials_total{study="failing", state="failed"}', values: 10x70}
      - {series: 'qomax_study_updated_timestamp_seconds{study="few"}', values: 0x70}
      - {series: 'qomax_trials_total{study="few", state="failed", instance="a"}', values: 6x70}
      - {series: 'qomax_trials_total{study="few", state="failed", instance="b"}', values: 6x70}
      - {series: 'qomax_study_updated_timestamp_seconds{study="old"}', values: -9000x70}
      - {series: 'qomax_trials_total{study="old", state="failed"}', values: 50x70}
    alert_rule_test:
      - eval_time: 3m
        alertname: QomaxTrialsLost
        exp_alerts:
          - exp_labels: {study: failing, state: failed, severity: warning}
            exp_annotations: {summary: 10 trials of failing have failed in the last hour.}
      - {eval_time: 65m, alertname: QomaxTrialsLost}

  - name: QomaxTrialsLost fires when 25% of recent trials expire but not when 8% fail
    interval: 1m
    input_series:
      - {series: 'qomax_study_updated_timestamp_seconds{study="s"}', values: 0+60x70}
      - {series: 'qomax_trials_total{study="s", state="completed"}', values: 90000+8x70}
      - {series: 'qomax_trials_total{study="s", state="expired"}', values: 0+3x70}
      - {series: 'qomax_trials_total{study="s", state="failed"}', values: 0+1x70}
    alert_rule_test:
      - eval_time: 70m
        alertname: QomaxTrialsLost
        exp_alerts:
          - exp_labels: {study: s, state: expired, severity: warning}
            exp_annotations: {summary: 180 trials of s have expired in the last hour.}

  - name: QomaxLeaderUnsettled ignores early and infrequent leader changes
    interval: 5m
    input_series:
      - {series: 'qomax_leader_changes_total{study="late"}', values: 0+1x20}
      - {series: 'qomax_trials_total{study="late", state="completed"}', values: 2000+10x20}
      - {series: 'qomax_leader{study="late", arm="x", instance="a"}', values: 1x20}
      - {series: 'qomax_leader{study="late", arm="x", instance="b"}', values: 1x20}
      - {series: 'qomax_leader{study="late", arm="y", instance="a"}', values: 0x20}
      - {series: 'qomax_study_finished{study="late"}', values: 0x20}
      - {series: 'qomax_leader_changes_total{study="early"}', values: 0+1x20}
      - {series: 'qomax_trials_total{study="early", state="completed"}', values: 0+100x20}
      - {series: 'qomax_leader{study="early", arm="x"}', values: 1x20}
      - {series: 'qomax_study_finished{study="early"}', values: 0x20}
      - {series: 'qomax_leader_changes_total{study="stable", instance="a"}', values: 0x10 3x10}
      - {series: 'qomax_leader_changes_total{study="stable", instance="b"}', values: 0x10 3x10}
      - {series: 'qomax_trials_total{study="stable", state="completed"}', values: 2000+10x20}
      - {series: 'qomax_leader{study="stable", arm="x"}', values: 1x20}
      - {series: 'qomax_study_finished{study="stable"}', values: 0x20}
    alert_rule_test:
      - eval_time: 90m
        alertname: QomaxLeaderUnsettled
        exp_alerts:
          - exp_labels: {study: late, severity: info}
            exp_annotations:
              summary: The leader of late keeps changing, after 1,000 trials for each arm.
