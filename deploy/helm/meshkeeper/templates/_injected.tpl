{{/* What injection.yaml adds to a pod. `{cel: EXPRESSION}` stands for a value that depends on the pod. */}}
{{- define "meshkeeper.injected" -}}
{{- $tls := .Values.injection.tlsSecret -}}
env:
  - {name: MESHKEEPER_ADDRESS, value: "unix:/run/meshkeeper/sidecar.sock"}
  - {name: MESHKEEPER_JOB, value: {cel: variables.job}}
  - {name: MESHKEEPER_RUN_ID, value: {cel: variables.launch}}
  - {name: MESHKEEPER_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: MESHKEEPER_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
mounts:
  - {name: meshkeeper, mountPath: /run/meshkeeper}
initContainers:
  - name: meshkeeper
    image: {{ include "meshkeeper.image" . | quote }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    restartPolicy: Always
    command: [meshkeeper-server, sidecar]
    args:
      - --listen=unix:/run/meshkeeper/sidecar.sock
      - --upstream={{ include "meshkeeper.name" . }}.{{ .Release.Namespace }}.svc:7470
    {{- if or .Values.auth.enabled $tls }}
    env:
      {{- if .Values.auth.enabled }}
      - name: MESHKEEPER_TOKEN
        valueFrom:
          secretKeyRef: {name: {cel: "variables.token[0]"}, key: {cel: "variables.token[1]"}}
      {{- end }}
      {{- if $tls }}
      - {name: MESHKEEPER_TLS_CA, value: /etc/meshkeeper/tls/ca.crt}
      {{- end }}
      {{- if .Values.tls.requireClientCertificate }}
      - {name: MESHKEEPER_TLS_CERT, value: /etc/meshkeeper/tls/tls.crt}
      - {name: MESHKEEPER_TLS_KEY, value: /etc/meshkeeper/tls/tls.key}
      {{- end }}
    {{- end }}
    # It opens no port, which two pods on a node's own network would compete for.
    startupProbe:
      exec:
        command: [test, -S, /run/meshkeeper/sidecar.sock]
      periodSeconds: 1
      failureThreshold: 60
    resources: {{ .Values.injection.resources | default dict | toJson }}
    securityContext:
      runAsNonRoot: true
      runAsUser: 65532
      runAsGroup: 65532
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
    volumeMounts:
      - {name: meshkeeper, mountPath: /run/meshkeeper}
      {{- if $tls }}
      - {name: meshkeeper-tls, mountPath: /etc/meshkeeper/tls, readOnly: true}
      {{- end }}
volumes:
  - {name: meshkeeper, emptyDir: {}}
  {{- if $tls }}
  - {name: meshkeeper-tls, secret: {secretName: {{ quote $tls }}}}
  {{- end }}
pullSecrets: [{{ range .Values.image.pullSecrets }}{name: {{ quote . }}}, {{ end }}]
{{- end -}}

{{/* A value as a CEL literal. The items of a list or map must have one type, so each is `dyn`. */}}
{{- define "meshkeeper.cel" -}}
{{- if kindIs "slice" . -}}
[{{ range $i, $item := . }}{{ if $i }}, {{ end }}dyn({{ include "meshkeeper.cel" $item }}){{ end }}]
{{- else if not (kindIs "map" .) -}}
{{ toJson . }}
{{- else if hasKey . "cel" -}}
{{ .cel }}
{{- else -}}
{ {{- range $key, $item := . }}{{ toJson $key }}: dyn({{ include "meshkeeper.cel" $item }}), {{ end -}} }
{{- end -}}
{{- end -}}
