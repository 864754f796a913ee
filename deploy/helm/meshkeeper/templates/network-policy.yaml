{{- if .Values.networkPolicy.enabled }}
{{- $rules := list }}
{{- range $port, $from := dict "grpc" .Values.networkPolicy.clients "metrics" .Values.networkPolicy.scrapers }}
{{- /* To Kubernetes, a rule with an empty `from` admits everyone. */}}
{{- if $from }}
{{- $rules = append $rules (dict "from" $from "ports" (list (dict "port" $port))) }}
{{- end }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "meshkeeper.metadata" (list . "" dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "meshkeeper.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # A command that is run in a standby's pod is sent on to the leader.
    - from:
        - podSelector:
            matchLabels:
              {{- include "meshkeeper.selector" . | nindent 14 }}
      ports:
        - port: grpc
    {{- with $rules }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
