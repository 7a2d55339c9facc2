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

{{- with .Values.worker }}
{{- $ranks := include "octavo.worker.ranks" . | int }}
{{- if mod $ranks .nodes }}
{{- fail (printf "worker.nodes, %v, must divide tensorParallelSize times pipelineParallelSize times dataParallelAttentionSize, %d." .nodes $ranks) }}
{{- end }}
{{- if and (or .autoscaling.enabled (.keda).enabled) (gt (int .nodes) 1) }}
{{- fail "worker.autoscaling and worker.keda cannot add a replica that spans several nodes; set worker.replicas." }}
{{- end }}
{{- if and .autoscaling.enabled (.keda).enabled }}
{{- fail "Enable only one of worker.autoscaling and worker.keda: each would undo the other." }}
{{- end }}
{{- if or (.keda).enabled (and .autoscaling.enabled .autoscaling.perModel) }}
{{- if regexMatch "--served[-_]model[-_]name|OCTAVO_SERVED_MODEL_NAME" (list .args .env | toJson) }}
{{- fail "The autoscaler finds the model by its name, so set worker.servedModelName in place of --served-model-name." }}
{{- end }}
{{- if and $.Values.schedulerAddress (not ($.Values.monitoring).matchers) }}
{{- fail "With schedulerAddress, set monitoring.matchers so that the autoscaler finds those schedulers' series." }}
{{- end }}
{{- end }}
{{- range ternary .autoscaling.metrics list (and .enabled .autoscaling.enabled | default false) }}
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
  "--ssl-certfile" "router.tlsSecret"
  "--api-key" "router.apiKeySecret"
  "--expected-models" "router.expectedModels"
  "--internal-token" "internal.tokenSecret"
  "--redis-url" "redis.urlSecret"
}}
{{- range $service := list "router" "scheduler" "worker" }}
{{- range (get $.Values $service).args }}
{{- $flag := splitList "=" . | first }}
{{- with get $owned $flag }}
{{- fail (printf "Set %s in place of %s in %s.args." . $flag $service) }}
{{- end }}
{{- end }}
{{- end }}
