{{- range include "octavo.workloads" (list . "router" "scheduler" "worker") | fromJsonArray }}
{{- if not (kindIs "invalid" .own.maxUnavailable) }}
{{- with merge . $ }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .own.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow # a pod that serves no one need not hold up a node
  selector:
    matchLabels: {{- include "octavo.selector" . | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
