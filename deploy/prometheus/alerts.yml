# Every replica reports the same study metrics, so rules apply max before sum.
groups:
  - name: qomax-servers
    rules:
      - alert: QomaxServerDown
        expr: up{job="qomax"} == 0 or absent(up{job="qomax"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape {{ or $labels.instance \"any qomax server\" }}."

      - alert: QomaxStoreErrors
        expr: increase(qomax_store_errors_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has store errors. See its log for the cause."

      - alert: QomaxStudiesOmitted
        expr: max by (job) (qomax_omitted_studies) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} studies exceed the series limit, and have no alerts."

  - name: qomax-studies
    rules:
      - record: study_state:qomax_trials:sum
        expr: |
          sum by (job, study, state) (max by (job, study, arm, state) (
            qomax_trials_total{state=~"open|completed|failed|expired"}))

      # Unlike increase(), this includes the trials of a new study before its first scrape.
      - record: study_state:qomax_trials:last_hour
        expr: |
          study_state:qomax_trials:sum - study_state:qomax_trials:sum offset 1h >= 0
          or study_state:qomax_trials:sum

      - record: study:qomax_idle_seconds:min
        expr: time() - max by (job, study) (qomax_study_updated_timestamp_seconds)

      - record: study:qomax_open_trials:sum
        expr: sum by (job, study) (max by (job, study, arm) (qomax_open_trials))

      # The divisor excludes voided trials: an outage's many fast failures would lower the mean.
      - record: study:qomax_trial_seconds:mean
        expr: |
          max by (job, study) (qomax_trial_seconds_total)
          / max by (job, study) (qomax_results)

      # Either no trial is open, or the study has been idle for 10 times the mean trial duration.
      - alert: QomaxStudyStalled
        expr: |
          study:qomax_idle_seconds:min > 30 * 60
          and max by (job, study) (qomax_study_finished) == 0
          and on (job, study) study_state:qomax_trials:sum{state="open"} > 0
          and (
            (study:qomax_open_trials:sum == 0 and study:qomax_idle_seconds:min < 24 * 3600)
            or (study:qomax_open_trials:sum > 0
                and study:qomax_idle_seconds:min > 10 * study:qomax_trial_seconds:mean)
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.study }} is unfinished, and has been idle for {{ humanizeDuration $value }}."

      # Only a successful trial ends an outage, so an abandoned study is excluded after a day.
      - alert: QomaxOutage
        expr: |
          max by (job, study, scope) (qomax_outages) > 0
          and on (job, study) max by (job, study) (qomax_study_finished) == 0
          and on (job, study) study:qomax_idle_seconds:min < 24 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.study }} has an outage with scope {{ $labels.scope }}. `qomax status` shows the reason."

      - alert: QomaxTrialsLost
        expr: |
          study_state:qomax_trials:last_hour{state=~"failed|expired"} >= 10
          > on (job, study) group_left
            0.2 * sum by (job, study) (study_state:qomax_trials:last_hour{state!="open"})
          and on (job, study) study:qomax_idle_seconds:min < 3600
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} trials of {{ $labels.study }} have {{ $labels.state }} in the last hour."

      - alert: QomaxLeaderUnsettled
        expr: |
          max by (job, study) (increase(qomax_leader_changes_total[1h])) >= 5
          and on (job, study) (
            study_state:qomax_trials:sum{state="completed"} offset 1h
            >= on (job, study) 1000 * count by (job, study) (max by (job, study, arm) (qomax_leader))
          )
          and max by (job, study) (qomax_study_finished) == 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The leader of {{ $labels.study }} keeps changing, after 1,000 trials for each arm."
