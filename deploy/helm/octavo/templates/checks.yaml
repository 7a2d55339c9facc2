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
{{- if and .redis.enabled .redis.urlSecret }}
{{- fail "With redis.urlSecret, set redis.enabled=false." }}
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
{{- $ranks := mul .tensorParallelSize .pipelineParallelSize }}
{{- if mod $ranks .nodes }}
{{- fail (printf "worker.nodes, %v, must divide tensorParallelSize times pipelineParallelSize, %d." .nodes $ranks) }}
{{- end }}
{{- if and .autoscaling.enabled (gt (int .nodes) 1) }}
{{- fail "worker.autoscaling cannot add a replica that spans several nodes; set worker.replicas." }}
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
  "--nnodes" "worker.nodes"
  "--node-rank" "worker.nodes"
  "--master-addr" "worker.nodes"
  "--ssl-certfile" "router.tlsSecret"
  "--api-key" "router.apiKeySecret"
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
