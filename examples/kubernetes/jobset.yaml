# A JobSet of two pods of two ranks. Each pod has a torchrun of its own, so there is no rendezvous
# to set up. When a pod fails, all of them start again, as another launch.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: job-46
spec:
  failurePolicy:
    maxRestarts: 3
  replicatedJobs:
    - name: node
      replicas: 1
      template:
        spec:
          completions: 2
          parallelism: 2
          backoffLimit: 0
          template:
            metadata:
              labels:
                # Adds the sidecar, and names the job as the JobSet.
                meshkeeper/coordinator: meshkeeper
            spec:
              restartPolicy: Never
              containers:
                - name: trainer
                  image: meshkeeper-example:0.3.0
                  command: [torchrun]
                  args: [--standalone, --nproc-per-node=2, /app/examples/kubernetes/train.py]
                  env:
                    - name: MESHKEEPER_NODES
                      value: "2"
                    - name: MESHKEEPER_NODE_RANK
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
