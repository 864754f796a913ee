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
