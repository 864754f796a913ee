# Prometheus rules. The chart's PrometheusRule and the Compose file both use this file as it is.
groups:
  - name: meshkeeper
    rules:
      - alert: MeshkeeperNoLeader
        # The first half names the installation, also when none of its replicas can be scraped.
        # The second takes over once no coordinator at all has been seen for an hour.
        expr: |
          (
            max by (namespace, job) (max_over_time(meshkeeper_leader[1h]))
            unless max by (namespace, job) (meshkeeper_leader) == 1
          )
          or absent_over_time(meshkeeper_leader[1h])
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No Meshkeeper coordinator is leading.
          description: >-
            Running jobs go on, but none can start or recover.
            Check the coordinators' logs and their store.

      - alert: MeshkeeperRequestStuck
        expr: max by (namespace, training_job) (meshkeeper_oldest_wait_seconds) > 120
        labels:
          severity: warning
        annotations:
          summary: A request of {{ $labels.training_job }} has waited for over two minutes.
          description: Run `meshkeeper describe {{ $labels.training_job }}` to see for whom.

      - alert: MeshkeeperGroupsKeepGrowing
        # A start or a restart is one jump, which holds this true for only ten minutes.
        expr: |
          sum by (namespace, training_job) (meshkeeper_groups_live)
          > sum by (namespace, training_job) (meshkeeper_groups_live offset 10m)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The live groups of {{ $labels.training_job }} have grown for half an hour.
          description: >-
            It probably makes groups in a loop and never releases them.
            `meshkeeper get groups {{ $labels.training_job }}` lists them.

      - alert: MeshkeeperRestartLoop
        expr: |
          round(sum by (namespace, training_job) (increase(meshkeeper_generations_total[30m]))) >= 4
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.training_job }} has started four times or more in half an hour."
          description: Run `meshkeeper describe {{ $labels.training_job }}` to see who was lost.

      - alert: MeshkeeperJobWaitsForNodes
        # A scheduler needs some minutes to replace a node.
        expr: max by (namespace, training_job) (meshkeeper_node_wait_seconds) > 600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.training_job }} has waited for nodes for over ten minutes."
          description: Run `meshkeeper diagnose {{ $labels.training_job }}` to see for which.

      - alert: MeshkeeperStorageBehind
        expr: max by (namespace, training_job) (meshkeeper_storage_lag_seconds) > 1800
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.training_job }} has had checkpoints only in memory for half an hour."
          description: Run `meshkeeper describe {{ $labels.training_job }}` to see why.

      - alert: MeshkeeperJobStalled
        # A rank that writes a checkpoint rightly stalls its job for some minutes.
        expr: |
          max by (namespace, training_job) (meshkeeper_hung_seconds) > 300
          and on (namespace, training_job) meshkeeper_verdict{verdict="stalled"} == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.training_job }} has been stalled for over five minutes."
          description: Run `meshkeeper diagnose {{ $labels.training_job }}` to see behind whom.

      - alert: MeshkeeperJobQuiet
        # A job is rightly quiet while all of its ranks save, evaluate or compile.
        expr: max by (namespace, training_job) (meshkeeper_verdict{verdict="quiet"}) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: No rank of {{ $labels.training_job }} has issued an operation for 15 minutes.
          description: Run `meshkeeper diagnose {{ $labels.training_job }}` to see where they are.

      - alert: MeshkeeperJobBlocked
        expr: max by (namespace, training_job) (meshkeeper_verdict{verdict=~"mismatch|lost"}) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.training_job }} is blocked by a mismatch or a lost rank."
          description: Run `meshkeeper diagnose {{ $labels.training_job }}` to see which.

      - alert: MeshkeeperJobSlow
        # A share of the time, since a checkpoint or a failover interrupts the verdict.
        expr: |
          max by (namespace, training_job) (avg_over_time(meshkeeper_verdict{verdict="slow"}[10m]))
          > 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Some ranks of {{ $labels.training_job }} keep the others waiting.
          description: Run `meshkeeper diagnose {{ $labels.training_job }}` to see which.
