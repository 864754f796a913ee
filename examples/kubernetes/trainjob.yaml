# job.yaml for Kubeflow Trainer v2, with the chart's injection in place of the variables.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: job-43-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: job-43
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              # Only a failed pod is replaced, and a late spare doesn't hold up the end.
              backoffLimit: 12
              successPolicy:
                rules: [{succeededCount: 2}]
              template:
                metadata:
                  labels:
                    # Adds the sidecar and the variables, and names the job as the TrainJob.
                    meshkeeper/coordinator: meshkeeper
                spec:
                  restartPolicy: Never
                  securityContext:
                    fsGroup: 1000
                  containers:
                    - name: node
                      image: meshkeeper-example:0.3.0
                      volumeMounts:
                        - {name: checkpoints, mountPath: /checkpoints}
                  volumes:
                    - name: checkpoints
                      persistentVolumeClaim:
                        claimName: job-43-checkpoints
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: job-43
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: job-43
  trainer:
    numNodes: 3
    numProcPerNode: 2
    command: [meshkeeper, launch]
    # Trainer passes the two numbers above in torchrun's variables. The flag leaves one node spare.
    args: [--nnodes=2, --hang-timeout=600, /app/examples/resume.py, /checkpoints/latest.pt]
