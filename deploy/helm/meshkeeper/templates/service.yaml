apiVersion: v1
kind: Service
metadata:
  {{- include "meshkeeper.metadata" (list . "" dict) | nindent 2 }}
spec:
  {{- if not .Values.etcd.endpoints }}
  # A restarted coordinator gives workers only a few seconds to come back. With no other replica
  # to prefer, they shouldn't have to wait for its readiness probe.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "meshkeeper.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
    - {name: metrics, port: 7471, targetPort: metrics}
