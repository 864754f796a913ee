apiVersion: v1
kind: Service
metadata:
  {{- include "meshkeeper.metadata" (list . "" dict) | nindent 2 }}
spec:
  {{- if not .Values.etcd.endpoints }}
  # The workers' grace runs from the coordinator's start. With no other replica to prefer, they
  # shouldn't spend it waiting for a readiness probe.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "meshkeeper.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
    - {name: metrics, port: 7471, targetPort: metrics}
