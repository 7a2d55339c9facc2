{{- define "octavo.scheduler.env" -}}
{{- if .Values.internal.tlsSecret }}
- {name: OCTAVO_INTERNAL_TLS_CERT, value: /etc/octavo/internal/tls.crt}
- {name: OCTAVO_INTERNAL_TLS_KEY, value: /etc/octavo/internal/tls.key}
{{- end }}
{{- end }}

{{- if .Values.scheduler.enabled }}
{{- with merge (dict "service" "scheduler" "own" .Values.scheduler) . }}
{{- /* An old scheduler stays until cached DNS answers, good for 30 s, have the new one. */}}
{{ include "octavo.deployment" (merge (dict "minReadySeconds" 35) .) }}
---
# Headless, since routers connect to every scheduler and workers choose one.
apiVersion: v1
kind: Service
metadata:
  {{- include "octavo.metadata" (merge (dict "name" (printf "%s-scheduler" (include "octavo.fleet" .))) .) | nindent 2 }}
  annotations:
    octavo/protocol: {{ index .Chart.Annotations "octavo/protocol" | quote }} # read by checks.yaml
spec:
  clusterIP: None
  selector: {{- include "octavo.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8001, targetPort: http}
    - {name: grpc, port: 50052, targetPort: grpc}
{{- if not .Values.internal.tokenSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "octavo.metadata" (merge (dict "name" (include "octavo.tokenSecret" .)) .) | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep # the fleet's other releases still use it
data:
  token: {{ include "octavo.keptSecret" (list . (include "octavo.tokenSecret" .) "token") | b64enc }}
{{- end }}
{{- end }}
{{- end }}
