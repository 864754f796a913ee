{{- if .Values.meshes }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "meshkeeper.metadata" (list . "-meshes" dict) | nindent 2 }}
data:
  meshes.yaml: |
    {{- range .Values.meshes }}
    --- {{ toJson . }}
    {{- end }}
{{- end }}
