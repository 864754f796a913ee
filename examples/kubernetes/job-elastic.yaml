# Two pods of two ranks, and a third pod of two spares. When a pod fails, the spares take its ranks
# and get the model from the other pod. The pod that Kubernetes then starts becomes the spares. If
# there are none for 30 s, the job shrinks, and it grows again when they come.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: job-44-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: job-44
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # Each pod may be replaced five times. The job can do without two that have used those up.
  backoffLimitPerIndex: 5
  maxFailedIndexes: 2
  # A preemption, an eviction or a lost node uses up none of those.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      restartPolicy: Never
      # By default a pod stays on a lost node for 300 s.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 20}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 20}
      securityContext:
        runAsNonRoot: true
        # The sidecar's socket is open to this group, which every container of the pod is in.
        fsGroup: 65532
      initContainers:
        # A native sidecar: it starts before the trainer, and doesn't keep the Job from completing.
        - name: meshkeeper
          image: meshkeeper:0.3.0
          restartPolicy: Always
          command: [meshkeeper-server, sidecar]
          args:
            - --listen=unix:/run/meshkeeper/sidecar.sock
            - --upstream=meshkeeper:7470
            - --metrics=0.0.0.0:7471
          env:
            - name: MESHKEEPER_TOKEN
              valueFrom:
                secretKeyRef: {name: meshkeeper-tokens, key: job.job-44}
          startupProbe:
            httpGet: {path: /readyz, port: 7471}
            periodSeconds: 1
            failureThreshold: 60
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 256Mi}
          volumeMounts:
            - {name: meshkeeper, mountPath: /run/meshkeeper}
      containers:
        - name: trainer
          image: meshkeeper-example:0.3.0
          command:
            - sh
            - -c
            - |
              if [ "$MESHKEEPER_NODE_RANK" -ge "$MESHKEEPER_NODES" ]; then
                export MESHKEEPER_SPARE=1
              fi
              exec "$@"
            - sh
          args:
            - torchrun
            - --standalone
            - --nproc-per-node=2
            - /app/examples/elastic.py
            - --shrink-after=30
            # Read only if both replicas are lost at once.
            - --checkpoint=/checkpoints
          env:
            - name: MESHKEEPER_JOB
              value: job-44
            - name: MESHKEEPER_NODES
              value: "2"
            - name: MESHKEEPER_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: MESHKEEPER_ADDRESS
              value: unix:/run/meshkeeper/sidecar.sock
            # Keeps the pods of an earlier Job of this name out of this one.
            - name: MESHKEEPER_RUN_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            # Where the others find this worker, which may become rank 0.
            - name: MESHKEEPER_HOST
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          volumeMounts:
            - {name: meshkeeper, mountPath: /run/meshkeeper}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: meshkeeper
          emptyDir: {}
        - name: checkpoints
          persistentVolumeClaim:
            claimName: job-44-checkpoints
