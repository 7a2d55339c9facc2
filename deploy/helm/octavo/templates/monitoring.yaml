{{/* An alert's expression for this fleet alone, so that two fleets can each have the rules. */}}
{{- define "octavo.scopedRule" -}}
{{- $fleet := include "octavo.fleetSeries" . | replace "$" "$$" }}
{{- $expr := regexReplaceAll `(octavo:[\w:]+)\{?` .rule.expr "${0}\x00" }}
{{- $expr = regexReplaceAll `\{\x00` $expr (printf "{%s," $fleet) }}
{{- $expr = regexReplaceAll `\x00` $expr (printf "{%s}" $fleet) }}
{{- $expr }}
{{- end }}

{{- $monitoring := .Values.monitoring | default dict }}
{{- range include "octavo.workloads" (list . "router" "scheduler" "worker") | fromJsonArray }}
{{- $context := merge . $ }}
{{- if ($monitoring.serviceMonitor).enabled }}
{{- with set $context "name" (printf "%s-%s-metrics" (include "octavo.poolName" $context) $context.service) }}
---
# With the pods that are not ready, which is when their metrics matter most.
apiVersion: v1
kind: Service
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "octavo.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ include "octavo.httpPort" . }}, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "octavo.metadata" (merge (dict "labels" $monitoring.labels) .) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "octavo.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitoring.serviceMonitor.interval | default "15s" }}
      relabelings:
        - {action: replace, targetLabel: fleet, replacement: {{ include "octavo.fleet" . | quote }}}
      {{- if .own.tlsSecret }}
      scheme: https
      tlsConfig: {{ $monitoring.serviceMonitor.routerTls | default (dict "insecureSkipVerify" true) | toJson }}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- with merge (dict "service" "monitoring") . }}
{{- if ($monitoring.alerts).enabled }}
{{- $groups := (.Files.Get "files/alerts.yml" | fromYaml).groups }}
{{- $unknown := $monitoring.alerts.disabled | default list }}
{{- range $group := $groups }}
{{- $kept := list }}
{{- range $group.rules }}
{{- $unknown = without $unknown .alert }}
{{- if not (has .alert ($monitoring.alerts.disabled | default list)) }}
{{- /* A sum drops the labels that would tell one fleet's alert from another's. */}}
{{- $_ := set . "labels" (merge (dict "namespace" $.Release.Namespace "fleet" (include "octavo.fleet" $)) (.labels | default dict)) }}
{{- $kept = append $kept (set . "expr" (include "octavo.scopedRule" (merge (dict "rule" .) $))) }}
{{- end }}
{{- end }}
{{- $_ := set $group "rules" $kept }}
{{- end }}
{{- with $unknown }}
{{- fail (printf "monitoring.alerts.disabled has %s, which files/alerts.yml does not." (join ", " .)) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "octavo.metadata" (merge (dict "labels" $monitoring.labels) .) | nindent 2 }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- if ($monitoring.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "octavo.metadata" (merge (dict "labels" ($monitoring.dashboard.labels | default (dict "grafana_dashboard" "1"))) .) | nindent 2 }}
data:
  octavo.json: {{ .Files.Get "files/grafana-dashboard.json" | toJson }}
{{- end }}
{{- end }}
