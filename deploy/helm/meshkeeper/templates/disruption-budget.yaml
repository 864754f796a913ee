{{- if and .Values.etcd.endpoints (gt (int .Values.etcd.replicas) 1) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "meshkeeper.metadata" (list . "" dict) | nindent 2 }}
spec:
  maxUnavailable: 1
  # While etcd is down every replica is unready, which mustn't block the draining of nodes.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "meshkeeper.selector" . | nindent 6 }}
{{- end }}
