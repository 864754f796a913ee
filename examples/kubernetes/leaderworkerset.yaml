# A LeaderWorkerSet with one group of two pods of two ranks. When a container fails, only it starts
# again; the ranks of the other pod call recover() and stay in their processes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: job-47-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: job-47
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: None
    workerTemplate:
      metadata:
        labels:
          # Adds the sidecar, and makes each group a job: job-47-0, job-47-1 and so on.
          meshkeeper/coordinator: meshkeeper
      spec:
        containers:
          - name: trainer
            image: meshkeeper-example:0.3.0
            # These pods never complete: a container that exits is started again.
            command: [sh, -c, '"$@" && exec sleep infinity', sh]
            args:
              - torchrun
              - --standalone
              - --nproc-per-node=2
              - /app/examples/recover.py
              - --checkpoint=/checkpoints/$(MESHKEEPER_JOB)
            env:
              - name: MESHKEEPER_NODES
                value: $(LWS_GROUP_SIZE)
              - name: MESHKEEPER_NODE_RANK
                value: $(LWS_WORKER_INDEX)
            volumeMounts:
              - {name: checkpoints, mountPath: /checkpoints}
        securityContext:
          # Lets the image's user write to the volume.
          fsGroup: 1000
        volumes:
          - name: checkpoints
            persistentVolumeClaim:
              claimName: job-47-checkpoints
