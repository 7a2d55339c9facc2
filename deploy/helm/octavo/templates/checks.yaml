{{/* Mistakes that values.schema.json cannot see, refused before they reach a cluster. */}}

{{- range list (include "octavo.name" .) (include "octavo.fleet" .) }}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$" .) }}
{{- fail (printf "%q cannot start a Service's name: use at most 40 of a-z, 0-9 and -, a letter first, in fullnameOverride and fleet." .) }}
{{- end }}
{{- end }}

{{- with .Values }}
{{- if and (or .router.enabled .worker.enabled) (not (or .scheduler.enabled .fleet .schedulerAddress)) }}
{{- fail "With scheduler.enabled=false, set fleet or schedulerAddress to say where the schedulers are." }}
{{- end }}
{{- if and .schedulerAddress (not .internal.tokenSecret) }}
{{- fail "With schedulerAddress, set internal.tokenSecret to a Secret that holds those schedulers' token." }}
{{- end }}
{{- if and .internal.rankTlsSecret (not .internal.tlsSecret) }}
{{- fail "With internal.rankTlsSecret, set internal.tlsSecret, whose ca.crt the nodes check each other by." }}
{{- end }}
{{- if and .redis.enabled .redis.urlSecret }}
{{- fail "With redis.urlSecret, set redis.enabled=false." }}
{{- end }}
{{- end }}

{{- /* A release that is installed has its images from somewhere, so its upgrades pass. */}}
{{- if and .Release.IsInstall (not .Values.image.registry) (ne .Values.image.pullPolicy "Never") }}
{{- range $service, $image := dict "router" .Values.image.core "scheduler" .Values.image.core "worker" .Values.image.worker }}
{{- if and (get $.Values $service).enabled (not (contains "/" $image)) }}
{{- fail "No images of Octavo are published. Run `make push REGISTRY=...` and set image.registry to the same, or set image.pullPolicy=Never if the nodes have the images already." }}
{{- end }}
{{- end }}
{{- end }}

{{- /* The schedulers that run now. Those of protocol 1 have no annotation. */}}
{{- if not (or .Values.allowProtocolChange .Values.schedulerAddress) }}
{{- with lookup "v1" "Service" .Release.Namespace (printf "%s-scheduler" (include "octavo.fleet" .)) }}
{{- $running := dig "metadata" "annotations" "octavo/protocol" "1" . }}
{{- $own := index $.Chart.Annotations "octavo/protocol" }}
{{- if ne $running $own }}
{{- fail (printf "The fleet %s speaks internal protocol %s and this chart speaks protocol %s, so requests would fail until a new worker has loaded. Install this chart as another fleet and move the clients to it, or set allowProtocolChange=true." (include "octavo.fleet" $) $running $own) }}
{{- end }}
{{- end }}
{{- end }}

{{- range $pool, $values := .Values.worker.pools }}
{{- $name := printf "%s-%s" (include "octavo.name" $) $pool }}
{{- if or (not (regexMatch "^[a-z][-a-z0-9]{0,38}[a-z0-9]$" $name)) (gt (len (print $.Release.Name $pool)) 62) }}
{{- fail (printf "%q cannot start the names of a pool: use at most 40 of a-z, 0-9 and - in it, by a shorter name in worker.pools." $name) }}
{{- end }}
{{- range keys (pick ($values | default dict) "model" "servedModelName" "cache" "cacheClaim" "pools") }}
{{- fail (printf "worker.pools.%s cannot set %s. For another model, install another release in the fleet." $pool .) }}
{{- end }}
{{- end }}

{{- $scaledRoles := dict }}
{{- $prefillLayouts := dict }}
{{- $decodeLayouts := list }}
{{- range include "octavo.workloads" (list . "worker") | fromJsonArray }}
{{- $context := merge . $ }}
{{- $path := include "octavo.valuesPath" $context }}
{{- with $context.own }}
{{- $ranks := include "octavo.worker.ranks" . | int }}
{{- if mod $ranks .nodes }}
{{- fail (printf "%s.nodes, %v, must divide tensorParallelSize times pipelineParallelSize times dataParallelAttentionSize, %d." $path .nodes $ranks) }}
{{- end }}
{{- if and (or .autoscaling.enabled (.keda).enabled) (gt (int .nodes) 1) }}
{{- fail (printf "%[1]s.autoscaling and %[1]s.keda cannot add a replica that spans several nodes; set %[1]s.replicas." $path) }}
{{- end }}
{{- if and .autoscaling.enabled (.keda).enabled }}
{{- fail (printf "Enable only one of %[1]s.autoscaling and %[1]s.keda: each would undo the other." $path) }}
{{- end }}
{{- if or (.keda).enabled (and .autoscaling.enabled .autoscaling.perModel) }}
{{- $role := .role | default "both" }}
{{- with get $scaledRoles $role }}
{{- fail (printf "%s and %s would both scale on all requests of the role %s; turn off the autoscaler of one." . $path $role) }}
{{- end }}
{{- $_ := set $scaledRoles $role $path }}
{{- if regexMatch "--served[-_]model[-_]name|OCTAVO_SERVED_MODEL_NAME" (list .args .env | toJson) }}
{{- fail "The autoscaler finds the model by its name, so set worker.servedModelName in place of --served-model-name." }}
{{- end }}
{{- if and $.Values.schedulerAddress (not ($.Values.monitoring).matchers) }}
{{- fail "With schedulerAddress, set monitoring.matchers so that the autoscaler finds those schedulers' series." }}
{{- end }}
{{- end }}
{{- range ternary .autoscaling.metrics list (.autoscaling.enabled | default false) }}
{{- $metric := dig "external" "metric" dict . }}
{{- if and $.Values.worker.pools (hasPrefix "octavo:" ($metric.name | default "")) (not (or $metric.selector $context.own.autoscaling.perModel)) }}
{{- fail (printf "With worker.pools, set %s.autoscaling.perModel=true, or it would scale on the load of every pool." $path) }}
{{- end }}
{{- range dig "external" "metric" "selector" "matchLabels" dict . }}
{{- if not (regexMatch "^([A-Za-z0-9]([-\\w.]{0,61}[A-Za-z0-9])?)?$" (toString .)) }}
{{- fail (printf "An autoscaler cannot select %q, which is no label's value; set worker.autoscaling.perModel=true in place of the selector." .) }}
{{- end }}
{{- end }}
{{- end }}
{{- $claim := (.cache).claim | default "none" }}
{{- if and .cacheClaim (ne $claim "none") }}
{{- fail "Set only one of worker.cacheClaim, a claim of yours, and worker.cache.claim." }}
{{- end }}
{{- if and (.cache).prefetch (not .cacheClaim) (ne $claim "shared") }}
{{- fail "worker.cache.prefetch needs a claim to fill: set worker.cache.claim=shared or worker.cacheClaim." }}
{{- end }}
{{- $layout := printf "%v %v %v" .device .tensorParallelSize .pipelineParallelSize }}
{{- if ne (toString .role) "prefill" }}
{{- $decodeLayouts = append $decodeLayouts $layout }}
{{- else }}
{{- $_ := set $prefillLayouts $path $layout }}
{{- if eq (toString (.kv).serve) "false" }}
{{- fail (printf "Decoders pull KV from prefill workers, so %s needs kv.serve=true." $path) }}
{{- else if and $.Values.internal.tlsSecret (not $.Values.internal.rankTlsSecret) }}
{{- fail "With internal.tlsSecret, prefill workers need a certificate to serve KV; set internal.rankTlsSecret." }}
{{- end }}
{{- end }}
{{- if and (.kv).diskVolume (.kv.diskClaim).size }}
{{- fail (printf "Set only one of %[1]s.kv.diskVolume and %[1]s.kv.diskClaim.size." $path) }}
{{- end }}
{{- if and (.kv).diskGiB (.kv.diskClaim).size }}
{{- $replicas := include "octavo.replicasAsked" $context | atoi | max 1 }}
{{- if lt (include "octavo.amount" .kv.diskClaim.size | float64) (mulf .kv.diskGiB $replicas 1073741824) }}
{{- fail (printf "%s.kv.diskClaim.size, %s, must hold kv.diskGiB, %v, for each replica (%d)." $path .kv.diskClaim.size .kv.diskGiB $replicas) }}
{{- end }}
{{- end }}
{{- $limits := (.resources).limits | default dict }}
{{- range $name, $mebibytes := include "octavo.kvNeeds" $context | fromJson }}
{{- with get $limits $name }}
{{- if le (include "octavo.amount" . | float64) (mulf $mebibytes 1048576) }}
{{- fail (printf "%[1]s.resources.limits.%[2]s, %[3]v, must be above the %[4]dMi of each pod that %[1]s.kv takes." $path $name . (int64 $mebibytes)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- /* With no decoder here, they are in another release. */}}
{{- range $path, $layout := $prefillLayouts }}
{{- if and $decodeLayouts (not (has $layout $decodeLayouts)) }}
{{- fail (printf "No decoder could use the KV of %s; give it their device, tensorParallelSize and pipelineParallelSize." $path) }}
{{- end }}
{{- end }}

{{- /* As flags, these would disagree with the probes and GPU limits, or show a secret. */}}
{{- $owned := dict
  "--host" "listenAddress"
  "--port" "router.service.httpPort"
  "--grpc-port" "router.service.grpcPort"
  "--drain-timeout" "drainSeconds"
  "--device" "worker.device"
  "--tensor-parallel-size" "worker.tensorParallelSize"
  "--pipeline-parallel-size" "worker.pipelineParallelSize"
  "--data-parallel-attention-size" "worker.dataParallelAttentionSize"
  "--nnodes" "worker.nodes"
  "--node-rank" "worker.nodes"
  "--master-addr" "worker.nodes"
  "--role" "worker.role"
  "--kv-port" "worker.kv.serve"
  "--kv-offloading-size" "worker.kv.hostGiB"
  "--kv-disk-path" "worker.kv.diskVolume"
  "--kv-disk-size" "worker.kv.diskGiB"
  "--ssl-certfile" "router.tlsSecret"
  "--api-key" "router.apiKeySecret"
  "--expected-models" "router.expectedModels"
  "--internal-token" "internal.tokenSecret"
  "--redis-url" "redis.urlSecret"
}}
{{- range $workload := include "octavo.workloads" (list . "router" "scheduler" "worker") | fromJsonArray }}
{{- range .own.args }}
{{- $flag := splitList "=" . | first }}
{{- with get $owned $flag }}
{{- fail (printf "Set %s in place of %s in %s.args." . $flag (include "octavo.valuesPath" $workload)) }}
{{- end }}
{{- end }}
{{- end }}
