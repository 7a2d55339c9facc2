{{/* A worker pod's resources as JSON: those given, and for the rest what its ranks and KV tiers need.
A request that is null, or under a null, is not made. */}}
{{- define "octavo.worker.resources" -}}
{{- $given := .own.resources | default dict }}
{{- $requests := $given.requests | default dict | deepCopy }}
{{- $limits := $given.limits | default dict | deepCopy }}
{{- $ranks := div (include "octavo.worker.ranks" .own | int) .own.nodes }}
{{- $needs := dict }}
{{- range $name, $each := .own.requestsPerRank }}
{{- $number := regexFind "^[0-9.]+" (toString $each) }}
{{- $_ := set $needs $name (print (mulf $number $ranks) (trimPrefix $number (toString $each))) }}
{{- end }}
{{- if and (hasKey (include "octavo.cacheVolume" . | fromYaml) "emptyDir") (not (hasPrefix "/" .own.model)) }}
{{- $_ := set $needs "ephemeral-storage" (include "octavo.cacheSize" .) }}
{{- end }}
{{- range $name, $mebibytes := include "octavo.kvNeeds" . | fromJson }}
{{- $others := divf (include "octavo.amount" (get $needs $name | default 0)) 1048576 }}
{{- $_ := set $needs $name (printf "%dMi" (addf $others $mebibytes | ceil | int64)) }}
{{- end }}
{{- $none := or (kindIs "invalid" .own.resources) (kindIs "invalid" (dig "requests" dict $given)) }}
{{- range $name, $need := $needs }}
{{- if not (or $none (hasKey $requests $name)) }}
{{- $limit := get $limits $name | default $need }}
{{- $over := gt (include "octavo.amount" $need | float64) (include "octavo.amount" $limit | float64) }}
{{- $_ := set $requests $name (ternary $limit $need $over) }}
{{- end }}
{{- end }}
{{- range $name, $request := $requests }}
{{- if kindIs "invalid" $request }}{{ $_ := unset $requests $name }}{{ end }}
{{- end }}
{{- if eq .own.device "cuda" }}
{{- $_ := merge $limits (dict .own.gpuResource $ranks) }}
{{- end }}
{{- $resources := omit $given "requests" "limits" }}
{{- with $requests }}{{ $_ := set $resources "requests" . }}{{ end }}
{{- with $limits }}{{ $_ := set $resources "limits" . }}{{ end }}
{{- toJson $resources }}
{{- end }}

{{/* The ranks of one replica, from `worker`. An upgrade that reuses values may lack a size. */}}
{{- define "octavo.worker.ranks" -}}
{{- mul .tensorParallelSize .pipelineParallelSize (.dataParallelAttentionSize | default 1) }}
{{- end }}

{{/* A quantity, such as 500m or 8Gi, as a plain number. */}}
{{- define "octavo.amount" -}}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) }}
{{- mulf (trimSuffix $unit (toString .)) (get $units $unit) }}
{{- end }}
