{{/* The Deployment of a router, a scheduler or a one-node worker, with its autoscaler if any. */}}
{{- define "octavo.deployment" -}}
{{- $autoscaled := dig "autoscaling" "enabled" false .own -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  {{- if not $autoscaled }}
  replicas: {{ int .own.replicas }}
  {{- end }}
  {{- with .minReadySeconds }}
  minReadySeconds: {{ . }}
  {{- end }}
  progressDeadlineSeconds: {{ add .own.startupSeconds (.waitSeconds | default 0) 600 }}
  strategy: {type: RollingUpdate, rollingUpdate: {{ toJson .own.strategy }}}
  selector:
    matchLabels: {{- include "octavo.selector" . | nindent 6 }}
  template: {{- include "octavo.pod" . | nindent 4 }}
{{- if $autoscaled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "octavo.name" . }}-{{ .service }}}
  {{- omit .own.autoscaling "enabled" | toYaml | nindent 2 }}
{{- end }}
{{- end }}
