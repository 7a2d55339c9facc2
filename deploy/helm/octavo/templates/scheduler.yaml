{{- if .Values.scheduler.enabled }}
{{- with merge (dict "service" "scheduler" "own" .Values.scheduler) . }}
{{- /*
A rollout or an eviction takes an old scheduler as soon as a new one is ready. By then cached DNS
answers, good for 30 s, must have the new one: so its address is published 35 s before that.
*/}}
{{ include "octavo.deployment" (merge (dict "readyAfterSeconds" 35) .) }}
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
  publishNotReadyAddresses: true
  selector: {{- include "octavo.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8001, targetPort: http}
    - {name: grpc, port: 50052, targetPort: grpc}
{{- /* A token that another release left behind stays as it is: Helm would refuse to adopt it. */}}
{{- $token := and (not .Values.internal.tokenSecret) (lookup "v1" "Secret" .Release.Namespace (include "octavo.tokenSecret" .)) }}
{{- $inherited := and $token (ne .Release.Name (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $token)) }}
{{- if not (or .Values.internal.tokenSecret $inherited) }}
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
