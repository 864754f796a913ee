# Kubeflow Trainer v2: two pods of two ranks under one torchrun, which reads the node rank and the
# rendezvous from Trainer's PET_ variables. The runtime serves any number of TrainJobs.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-meshkeeper
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    torch: {}
  template:
    spec:
      # When a pod fails, all of them start again, as another launch.
      failurePolicy:
        maxRestarts: 3
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                metadata:
                  labels:
                    # Adds the sidecar, and names the job as the TrainJob.
                    meshkeeper/coordinator: meshkeeper
                spec:
                  restartPolicy: Never
                  containers:
                    - name: node
                      image: meshkeeper-example:0.3.0
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: job-45
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: torch-meshkeeper
  trainer:
    numNodes: 2
    numProcPerNode: 2
    command: [torchrun]
    args: [/app/examples/kubernetes/train.py]
