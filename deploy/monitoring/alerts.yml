# Each target needs a `run` label. alerts.test.yml has a case for each rule.
groups:
  - name: rollcast
    rules:
      - alert: RollcastStalled
        expr: |
          rollcast_running == 1
          and (rollcast_seconds_since_update > 60 + 5 * (rollcast_usual_update_seconds > 0)
               or rollcast_seconds_since_update > 600 and rollcast_usual_update_seconds == 0)
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.run }} has stopped making updates. `rollcast status` says what it waits for."

      - alert: RollcastWaiting
        expr: rollcast_waiting == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.run }} is waiting for {{ $labels.on }}. Look at those workers' logs."

      - alert: RollcastNotExact
        expr: rollcast_exact == 0 and rollcast_running == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.run }} will not repeat bit for bit. The learner's log has the reason."

      - alert: RollcastNotLearning
        expr: rollcast_health_warning{kind!="compiled_step"} == 1 and on (run) rollcast_running == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.run }} has the health warning {{ $labels.kind }}. `rollcast status` names the likely fix."

      # A container that has ended drops out of discovery, and so is never seen to be down.
      - alert: RollcastTargetDown
        expr: |
          up{run!=""} == 0
          or on (run, job) (
            last_over_time(rollcast_running[30m]) == 1
            unless on (run) rollcast_running
            unless on (run) last_over_time(rollcast_running[30m]) == 0
          )
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The {{ $labels.job }} of {{ $labels.run }} does not answer."

      - alert: RollcastCheckpointsFailing
        expr: max_over_time(rollcast_failed_writes_total[30m]) > 0 or rollcast_checkpoint_running_seconds > 600
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.run }} cannot write its checkpoints. Look at its volume."

      - alert: RollcastSpareServers
        expr: rollcast_spare_servers > 0 and rollcast_running == 1
        for: 10m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.run }} has {{ $value }} env servers with no group. Scale them down."

      - alert: RollcastServeFailing
        expr: |
          sum by (run) (increase(rollcast_serve_refusals_total{status=~"429|5.."}[5m])) > 0
          or sum by (run) (increase(rollcast_serve_failed_writes_total[5m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "A server of {{ $labels.run }} turns sound requests away. Look at its load and its log's disk."

      - alert: RollcastServeStale
        expr: rollcast_serve_stale == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "A server of {{ $labels.run }} has refused a new policy, or lost its learner. Its log says why."
