# Two pods of two ranks under one torchrun rendezvous. When a pod fails, all of them start again.
apiVersion: v1
kind: Service
metadata:
  name: job-42
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: job-42
---
apiVersion: batch/v1
kind: Job
metadata:
  name: job-42
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  template:
    spec:
      # With the Service, this names the pods job-42-0.job-42 and job-42-1.job-42.
      subdomain: job-42
      restartPolicy: Never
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
                secretKeyRef: {name: meshkeeper-tokens, key: job.job-42}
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
          command: [torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=job-42-0.job-42
            - --master-port=29500
            - /app/examples/kubernetes/train.py
          env:
            - name: MESHKEEPER_ADDRESS
              value: unix:/run/meshkeeper/sidecar.sock
            # Keeps the pods of an earlier Job of this name out of this one.
            - name: MESHKEEPER_RUN_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            # Where the others find rank 0.
            - name: MESHKEEPER_HOST
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          volumeMounts:
            - {name: meshkeeper, mountPath: /run/meshkeeper}
      volumes:
        - name: meshkeeper
          emptyDir: {}
