# For `promtool test rules`.
rule_files: [../../deploy/helm/meshkeeper/files/alerts.yaml]
evaluation_interval: 30s

tests:
  - name: a failover is no alert
    interval: 30s
    input_series:
      - {series: 'meshkeeper_leader{job="m", instance="a"}', values: 1x10 stale}
      - {series: 'meshkeeper_leader{job="m", instance="b"}', values: 0x11 1x20}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[15m])', eval_time: 15m, exp_samples: []}

  - name: of three installations, one has only standbys and one is gone
    interval: 1m
    input_series:
      - {series: 'meshkeeper_leader{job="m", namespace="well"}', values: 1x10}
      - {series: 'meshkeeper_leader{job="m", namespace="standing-by"}', values: 1x2 0x8}
      - {series: 'meshkeeper_leader{job="m", namespace="gone"}', values: 1x2 stale}
    alert_rule_test:
      - alertname: MeshkeeperNoLeader
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: m, namespace: standing-by}
            exp_annotations: &no-leader
              summary: No Meshkeeper coordinator is leading.
              description: >-
                Running jobs go on, but none can start or recover.
                Check the coordinators' logs and their store.
          - exp_labels: {severity: critical, job: m, namespace: gone}
            exp_annotations: *no-leader

  - name: the only installation stays gone
    interval: 1m
    input_series:
      - {series: 'meshkeeper_leader{job="m"}', values: 1x2 stale}
    alert_rule_test:
      - alertname: MeshkeeperNoLeader
        eval_time: 2h
        exp_alerts:
          - {exp_labels: {severity: critical}, exp_annotations: *no-leader}

  - name: a slow peer is no alert, and a wait that goes on is
    interval: 1m
    input_series:
      - {series: 'meshkeeper_oldest_wait_seconds{training_job="slow"}', values: 0 0 30 90 0}
      - {series: 'meshkeeper_oldest_wait_seconds{training_job="stuck"}', values: 0+60x4}
    alert_rule_test:
      - alertname: MeshkeeperRequestStuck
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, training_job: stuck}
            exp_annotations:
              summary: A request of stuck has waited for over two minutes.
              description: Run `meshkeeper describe stuck` to see for whom.

  - name: a start and a restart are no leak, and steady growth is
    interval: 1m
    input_series:
      - series: 'meshkeeper_groups_live{training_job="steady", backend="gloo"}'
        values: 0x12 50x15 0 50x30
      - series: 'meshkeeper_groups_live{training_job="leaky", backend="gloo"}'
        values: 5+1x60
    alert_rule_test:
      - {alertname: MeshkeeperGroupsKeepGrowing, eval_time: 35m, exp_alerts: []}
      - alertname: MeshkeeperGroupsKeepGrowing
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, training_job: leaky}
            exp_annotations:
              summary: The live groups of leaky have grown for half an hour.
              description: >-
                It probably makes groups in a loop and never releases them.
                `meshkeeper get groups leaky` lists them.

  - name: restarts add up across a failover, and old ones don't count
    interval: 1m
    input_series:
      - series: 'meshkeeper_generations_total{training_job="looping", instance="a"}'
        values: 0x4 1x4 2x4 stale
      - series: 'meshkeeper_generations_total{training_job="looping", instance="b"}'
        values: _x15 0x4 1x4 2x40
      - series: 'meshkeeper_generations_total{training_job="calm", instance="a"}'
        values: 9x10 10x50
    alert_rule_test:
      - alertname: MeshkeeperRestartLoop
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, training_job: looping}
            exp_annotations:
              summary: looping has started four times or more in half an hour.
              description: Run `meshkeeper describe looping` to see who was lost.
      - {alertname: MeshkeeperRestartLoop, eval_time: 45m, exp_alerts: []}

  - name: a checkpoint is no alert, and a stall that goes on is
    interval: 1m
    input_series:
      - {series: 'meshkeeper_hung_seconds{training_job="saving"}', values: 0 0 0 60 120 180 240 0}
      - {series: 'meshkeeper_verdict{training_job="saving", verdict="stalled"}', values: 0x2 1x3 0}
      - {series: 'meshkeeper_hung_seconds{training_job="hung"}', values: 0+60x7}
      - {series: 'meshkeeper_verdict{training_job="hung", verdict="stalled"}', values: 0 1x6}
      - {series: 'meshkeeper_hung_seconds{training_job="cycle"}', values: 0+60x7}
      - {series: 'meshkeeper_verdict{training_job="cycle", verdict="stalled"}', values: 0x7}
    alert_rule_test:
      - alertname: MeshkeeperJobStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, training_job: hung}
            exp_annotations:
              summary: hung has been stalled for over five minutes.
              description: Run `meshkeeper diagnose hung` to see behind whom.

  - name: ten minutes in which all ranks save are no alert, and storage that stays out is
    interval: 1m
    input_series:
      - {series: 'meshkeeper_verdict{training_job="saving", verdict="quiet"}', values: 1x9 0 1x9}
      - {series: 'meshkeeper_verdict{training_job="hung", verdict="quiet"}', values: 0 1x19}
    alert_rule_test:
      - {alertname: MeshkeeperJobQuiet, eval_time: 9m, exp_alerts: []}
      - alertname: MeshkeeperJobQuiet
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: warning, training_job: hung}
            exp_annotations:
              summary: No rank of hung has issued an operation for 15 minutes.
              description: Run `meshkeeper diagnose hung` to see where they are.

  - name: a loss that is soon recovered is no alert, and a mismatch is
    interval: 30s
    input_series:
      - {series: 'meshkeeper_verdict{training_job="recovers", verdict="lost"}', values: 0x4 1 1 0}
      - {series: 'meshkeeper_verdict{training_job="cycle", verdict="mismatch"}', values: 0 1x6}
      - {series: 'meshkeeper_verdict{training_job="saving", verdict="stalled"}', values: 0 1x6}
    alert_rule_test:
      - alertname: MeshkeeperJobBlocked
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, training_job: cycle}
            exp_annotations:
              summary: cycle is blocked by a mismatch or a lost rank.
              description: Run `meshkeeper diagnose cycle` to see which.

  - name: three slow minutes are no alert, and a slow rank is, also across a checkpoint
    interval: 1m
    input_series:
      - {series: 'meshkeeper_verdict{training_job="brief", verdict="slow"}', values: 0x19 1x2 0x9}
      - {series: 'meshkeeper_verdict{training_job="slow", verdict="slow"}', values: 0x9 1x12 0 0 1x5}
    alert_rule_test:
      - alertname: MeshkeeperJobSlow
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, training_job: slow}
            exp_annotations:
              summary: Some ranks of slow keep the others waiting.
              description: Run `meshkeeper diagnose slow` to see which.

  - name: a node that is replaced in five minutes is no alert, and one that never comes is
    interval: 1m
    input_series:
      - {series: 'meshkeeper_node_wait_seconds{training_job="replaced"}', values: 0+60x5 0x6}
      - {series: 'meshkeeper_node_wait_seconds{training_job="short"}', values: 0+60x12}
    alert_rule_test:
      - {alertname: MeshkeeperJobWaitsForNodes, eval_time: 5m, exp_alerts: []}
      - alertname: MeshkeeperJobWaitsForNodes
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, training_job: short}
            exp_annotations:
              summary: short has waited for nodes for over ten minutes.
              description: Run `meshkeeper diagnose short` to see for which.

  - name: storage that takes ten minutes for each checkpoint is no alert, and one that is stuck is
    interval: 5m
    input_series:
      - {series: 'meshkeeper_storage_lag_seconds{training_job="slow"}', values: 0 300 600 0 300 600 0 300}
      - {series: 'meshkeeper_storage_lag_seconds{training_job="stuck"}', values: 0+300x7}
    alert_rule_test:
      - alertname: MeshkeeperStorageBehind
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, training_job: stuck}
            exp_annotations:
              summary: stuck has had checkpoints only in memory for half an hour.
              description: Run `meshkeeper describe stuck` to see why.
