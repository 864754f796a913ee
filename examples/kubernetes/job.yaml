# Two pods of two ranks, and a third as a spare. When a pod fails, the spare takes its ranks, and
# the pod that Kubernetes then starts becomes the spare.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: job-42-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: job-42
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # As many as --nnodes. A spare that starts after the training has ended would wait, and then fail.
  successPolicy:
    rules: [{succeededCount: 2}]
  # For all pods together. A limit for each index could fail the Job in spite of the rule above.
  backoffLimit: 12
  # A preemption, an eviction, a lost node or `meshkeeper drain` uses up none of those.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {operator: In, values: [75]}
  template:
    spec:
      restartPolicy: Never
      # A spare is of most use on a node of its own.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {batch.kubernetes.io/job-name: job-42}
      # By default a pod stays on a lost node for 300 s.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 20}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 20}
      securityContext:
        runAsNonRoot: true
        # Lets the image's user write to the volume.
        fsGroup: 1000
      containers:
        - name: trainer
          image: meshkeeper-example:0.3.0
          command: [meshkeeper, launch]
          args:
            - --job=job-42
            - --nnodes=2
            - --nproc-per-node=2
            - --hang-timeout=600
            - --drain-status=75
            - /app/examples/resume.py
            - /checkpoints/latest.pt
          env:
            - name: MESHKEEPER_ADDRESS
              value: meshkeeper:7470
            - name: MESHKEEPER_TOKEN
              valueFrom:
                secretKeyRef: {name: meshkeeper-tokens, key: job.job-42}
            # Keeps the pods of an earlier Job of this name out of this one.
            - name: MESHKEEPER_RUN_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            # Faults are put down to the node, which outlasts the pod.
            - name: MESHKEEPER_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # Where the other pods reach this one.
            - name: MESHKEEPER_HOST
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim:
            claimName: job-42-checkpoints
