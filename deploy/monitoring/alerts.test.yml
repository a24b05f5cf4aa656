# promtool test rules deploy/monitoring/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a run stalls, but not one that is slow, starting or over
    interval: 1m
    input_series:
      - { series: 'rollcast_running{run="a", job="learner"}', values: 1+0x9 }
      - { series: 'rollcast_usual_update_seconds{run="a", job="learner"}', values: 2+0x9 }
      - { series: 'rollcast_seconds_since_update{run="a", job="learner"}', values: 0+60x9 }
      - { series: 'rollcast_running{run="slow", job="learner"}', values: 1+0x9 }
      - { series: 'rollcast_usual_update_seconds{run="slow", job="learner"}', values: 100+0x9 }
      - { series: 'rollcast_seconds_since_update{run="slow", job="learner"}', values: 0+60x9 }
      - { series: 'rollcast_running{run="starting", job="learner"}', values: 1+0x9 }
      - { series: 'rollcast_usual_update_seconds{run="starting", job="learner"}', values: 0+0x9 }
      - { series: 'rollcast_seconds_since_update{run="starting", job="learner"}', values: 0+60x9 }
      - { series: 'rollcast_running{run="over", job="learner"}', values: 0+0x9 }
      - { series: 'rollcast_usual_update_seconds{run="over", job="learner"}', values: 2+0x9 }
      - { series: 'rollcast_seconds_since_update{run="over", job="learner"}', values: 0+60x9 }
    alert_rule_test:
      - { alertname: RollcastStalled, eval_time: 1m, exp_alerts: [] }
      - alertname: RollcastStalled
        eval_time: 2m
        exp_alerts:
          - exp_labels: { run: a, job: learner, severity: critical }
            exp_annotations:
              summary: "a has stopped making updates. `rollcast status` says what it waits for."

  - name: a run never makes its first update
    interval: 1m
    input_series:
      - { series: 'rollcast_running{run="a", job="learner"}', values: 1+0x12 }
      - { series: 'rollcast_usual_update_seconds{run="a", job="learner"}', values: 0+0x12 }
      - { series: 'rollcast_seconds_since_update{run="a", job="learner"}', values: 0+60x12 }
    alert_rule_test:
      - { alertname: RollcastStalled, eval_time: 10m, exp_alerts: [] }
      - alertname: RollcastStalled
        eval_time: 11m
        exp_alerts:
          - exp_labels: { run: a, job: learner, severity: critical }
            exp_annotations:
              summary: "a has stopped making updates. `rollcast status` says what it waits for."

  - name: a long wait, but not a short one
    interval: 1m
    input_series:
      - { series: 'rollcast_waiting{run="a", job="learner", on="inference"}', values: 1 1 0 1 1 1 }
    alert_rule_test:
      - { alertname: RollcastWaiting, eval_time: 4m, exp_alerts: [] }
      - alertname: RollcastWaiting
        eval_time: 5m
        exp_alerts:
          - exp_labels: { run: a, job: learner, "on": inference, severity: warning }
            exp_annotations:
              summary: "a is waiting for inference. Look at those workers' logs."

  - name: the promise is lost
    interval: 1m
    input_series:
      - { series: 'rollcast_running{run="a", job="learner"}', values: 1 1 }
      - { series: 'rollcast_exact{run="a", job="learner"}', values: 1 0 }
    alert_rule_test:
      - { alertname: RollcastNotExact, eval_time: 0m, exp_alerts: [] }
      - alertname: RollcastNotExact
        eval_time: 1m
        exp_alerts:
          - exp_labels: { run: a, job: learner, severity: warning }
            exp_annotations:
              summary: "a will not repeat bit for bit. The learner's log has the reason."

  - name: a worker is silent and a learner vanishes, but not one whose run is over
    interval: 1m
    input_series:
      - { series: 'up{run="a", job="inference"}', values: 1 0 0 0 }
      - { series: 'rollcast_running{run="gone", job="learner"}', values: 1 stale }
      - { series: 'rollcast_running{run="over", job="learner"}', values: 1 0 stale }
    alert_rule_test:
      - { alertname: RollcastTargetDown, eval_time: 1m, exp_alerts: [] }
      - alertname: RollcastTargetDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { run: a, job: inference, severity: critical }
            exp_annotations:
              summary: "The inference of a does not answer."
          - exp_labels: { run: gone, job: learner, severity: critical }
            exp_annotations:
              summary: "The learner of gone does not answer."

  - name: a write fails and the learner ends, or a checkpoint hangs
    interval: 1m
    input_series:
      - { series: 'rollcast_failed_writes_total{run="a", job="learner"}', values: 0 0 1 stale }
      - { series: 'rollcast_checkpoint_running_seconds{run="hung", job="learner"}', values: 0+60x12 }
    alert_rule_test:
      - { alertname: RollcastCheckpointsFailing, eval_time: 1m, exp_alerts: [] }
      - alertname: RollcastCheckpointsFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: { run: a, job: learner, severity: critical }
            exp_annotations:
              summary: "a cannot write its checkpoints. Look at its volume."
          - exp_labels: { run: hung, job: learner, severity: critical }
            exp_annotations:
              summary: "hung cannot write its checkpoints. Look at its volume."

  - name: servers idle for long
    interval: 1m
    input_series:
      - { series: 'rollcast_running{run="a", job="learner"}', values: 1+0x12 }
      - { series: 'rollcast_spare_servers{run="a", job="learner"}', values: 0 3+0x11 }
    alert_rule_test:
      - { alertname: RollcastSpareServers, eval_time: 10m, exp_alerts: [] }
      - alertname: RollcastSpareServers
        eval_time: 11m
        exp_alerts:
          - exp_labels: { run: a, job: learner, severity: info }
            exp_annotations:
              summary: "a has 3 env servers with no group. Scale them down."

  - name: a health warning holds in a live run, but not once it has passed or the run is over
    interval: 1m
    input_series:
      - { series: 'rollcast_running{run="a", job="learner"}', values: 1+0x3 }
      - { series: 'rollcast_health_warning{run="a", job="learner", kind="no_reward"}', values: 1 1 0 0 }
      - { series: 'rollcast_running{run="over", job="learner"}', values: 0+0x3 }
      - { series: 'rollcast_health_warning{run="over", job="learner", kind="no_reward"}', values: 1+0x3 }
    alert_rule_test:
      - alertname: RollcastNotLearning
        eval_time: 1m
        exp_alerts:
          - exp_labels: { run: a, job: learner, kind: no_reward, severity: warning }
            exp_annotations:
              summary: "a has the health warning no_reward. `rollcast status` names the likely fix."
      - { alertname: RollcastNotLearning, eval_time: 3m, exp_alerts: [] }

  - name: a server's own failures count, and its callers' mistakes do not
    interval: 1m
    input_series:
      - { series: 'rollcast_serve_refusals_total{run="a", status="400"}', values: 0+5x6 }
      - { series: 'rollcast_serve_refusals_total{run="a", status="507"}', values: 0 0 0 0 9 9 9 }
      - { series: 'rollcast_serve_stale{run="a"}', values: 0 0 0 1 1 1 1 }
    alert_rule_test:
      - { alertname: RollcastServeFailing, eval_time: 3m, exp_alerts: [] }
      - { alertname: RollcastServeStale, eval_time: 3m, exp_alerts: [] }
      - alertname: RollcastServeFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: { run: a, severity: critical }
            exp_annotations:
              summary: "A server of a turns sound requests away. Look at its load and its log's disk."
      - alertname: RollcastServeStale
        eval_time: 5m
        exp_alerts:
          - exp_labels: { run: a, severity: warning }
            exp_annotations:
              summary: "A server of a has refused a new policy, or lost its learner. Its log says why."
