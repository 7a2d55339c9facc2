{{/* One replica, with a pod for each node. The context has its name, `replica`, and `replicaLabels`. */}}
{{- define "octavo.replicaSpec" -}}
serviceName: {{ include "octavo.poolName" . }}-worker
replicas: {{ .own.nodes }}
podManagementPolicy: Parallel
updateStrategy: {type: OnDelete} # so that `kubectl rollout restart` does not stop pods one by one
selector:
  matchLabels:
    {{- include "octavo.selector" . | nindent 4 }}
    {{- toYaml .replicaLabels | nindent 4 }}
template: {{- include "octavo.pod" . | nindent 2 }}
{{- if eq (toString (.own.cache).claim) "perPod" }}
persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
volumeClaimTemplates:
  - metadata: {name: cache}
    spec: {{- include "octavo.cacheClaimSpec" . | nindent 6 }}
{{- end }}
{{- end }}

{{/*
As JSON, the `name` and `spec` that the values give the replica at `index`. A replica's pods refuse
each other unless their settings agree, so its StatefulSet is never changed: the name has a hash of
the spec, and a change makes another.
*/}}
{{- define "octavo.wantedReplica" -}}
{{- $labels := dict "octavo/replica" (printf "%s-worker-%d" (include "octavo.poolName" .) .index) }}
{{- $hash := include "octavo.replicaSpec" (merge (dict "replica" "unnamed" "replicaLabels" $labels) .) | fromYaml | toJson | sha256sum | trunc 6 }}
{{- /* Kubernetes makes no pods for a StatefulSet whose name has over 52 characters. */}}
{{- $name := printf "%s-worker-%d-%s" (include "octavo.poolName" . | trunc 34) .index $hash }}
{{- $own := merge (dict "replica" $name "replicaLabels" (merge (dict "octavo/settings" $hash) $labels)) . }}
{{- $protocol := index .Chart.Annotations "octavo/protocol" }}
{{- dict "name" $name "protocol" $protocol "spec" (include "octavo.replicaSpec" $own | fromYaml) | toJson }}
{{- end }}

{{/* A strategy's count or percentage, as a number of replicas. Takes (value, replicas). */}}
{{- define "octavo.share" -}}
{{- $share := ternary "25%" (toString (first .)) (kindIs "invalid" (first .)) }}
{{- if hasSuffix "%" $share }}{{ divf (mul (trimSuffix "%" $share) (last .)) 100 }}{{ else }}{{ $share }}{{ end }}
{{- end }}

{{/*
As JSON, the StatefulSets to have now: `wanted` ones, and `kept` ones that serve with older settings.
Kubernetes has no controller that rolls whole StatefulSets, so each upgrade takes the step that a
Deployment with the same `strategy` would take next.
*/}}
{{- define "octavo.rollout" -}}
{{- $worker := merge (dict "envTemplate" "octavo.worker.env") . }}
{{- $count := int $worker.own.replicas }}
{{- $surge := include "octavo.share" (list ($worker.own.strategy).maxSurge $count) | ceil | int }}
{{- $down := include "octavo.share" (list ($worker.own.strategy).maxUnavailable $count) | floor | int }}
{{- $down = ternary 1 $down (eq (add $surge $down) 0) }}
{{- $live := (lookup "apps/v1" "StatefulSet" .Release.Namespace "").items }}

{{- $wanted := list }}
{{- $behind := list }}
{{- range $index := until $count }}
{{- $new := include "octavo.wantedReplica" (merge (dict "index" $index) $worker) | fromJson }}
{{- $serving := dict }}
{{- range $live }}
{{- $same := eq (dig "spec" "selector" "matchLabels" "octavo/replica" "" .) (index $new.spec.selector.matchLabels "octavo/replica") }}
{{- $ready := ge (dig "status" "readyReplicas" 0 . | int64) (max 1 .spec.replicas) }}
{{- $protocol := dig "metadata" "annotations" "octavo/protocol" "1" . }}
{{- /* The new schedulers are about to refuse a replica of another protocol. */}}
{{- if and $same $ready (or (eq $protocol $new.protocol) (not $.Values.allowProtocolChange)) }}
{{- $_ := set $serving .metadata.name (dict "name" .metadata.name "protocol" $protocol "spec" .spec) }}
{{- end }}
{{- end }}
{{- if and $serving (not (hasKey $serving $new.name)) }}
{{- $behind = append $behind (dict "new" $new "old" (get $serving (keys $serving | sortAlpha | first))) }}
{{- else }}
{{- $wanted = append $wanted $new }}
{{- if not $serving }}{{ $down = sub $down 1 }}{{ end }}
{{- end }}
{{- end }}

{{- $kept := list }}
{{- $down = max $down 0 }}
{{- range $place, $replica := $behind }}
{{- if lt $place (add $down $surge) }}{{ $wanted = append $wanted .new }}{{ end }}
{{- if ge $place $down }}{{ $kept = append $kept .old }}{{ end }}
{{- end }}
{{- dict "wanted" $wanted "kept" $kept | toJson }}
{{- end }}
