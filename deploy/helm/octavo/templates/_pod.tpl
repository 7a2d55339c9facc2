{{/* The pod of a router, a scheduler or a worker. The context may name an `envTemplate`. */}}
{{- define "octavo.pod" -}}
{{- $http := include "octavo.httpPort" . | int -}}
{{- $grpc := get (dict "router" 50051 "scheduler" 50052 "worker" 50053) .service -}}
{{- $pause := ternary 5 0 (eq .service "router") -}}
{{- $scheme := ternary "http" "https" (empty .own.tlsSecret) -}}
{{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString $http) "prometheus.io/scheme" $scheme -}}
metadata: {{- include "octavo.podMetadata" (merge (dict "annotations" $scrape) .) | nindent 2 }}
spec:
  {{- include "octavo.podSettings" . | nindent 2 }}
  terminationGracePeriodSeconds: {{ add $pause .own.drainSeconds 15 }}
  {{- include "octavo.spreading" . | nindent 2 }}
  {{- with .own.initContainers }}
  initContainers:
    {{- range . }}
    - {{ mergeOverwrite (dict "securityContext" (include "octavo.securityContext" $ | fromJson)) . | toJson }}
    {{- end }}
  {{- end }}
  containers:
    - name: {{ .service }}
      image: {{ include "octavo.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: {{ prepend .own.args .service | toJson }}
      ports:
        - {name: http, containerPort: {{ $http }}}
        - {name: grpc, containerPort: {{ $grpc }}}
        {{- range include "octavo.kvPorts" . | fromJsonArray }}
        - {{ toJson . }}
        {{- end }}
      env:
        - {name: OCTAVO_HOST, value: {{ .Values.listenAddress | quote }}}
        - {name: OCTAVO_PORT, value: {{ $http | quote }}}
        - {name: OCTAVO_GRPC_PORT, value: {{ $grpc | quote }}}
        - {name: OCTAVO_DRAIN_TIMEOUT, value: {{ int .own.drainSeconds | quote }}}
        {{- include "octavo.fleetEnv" . | nindent 8 }}
        {{- with .envTemplate }}{{ include . $ | nindent 8 }}{{ end }}
        {{- with .own.env }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .own.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      {{- include "octavo.probes" . | nindent 6 }}
      {{- if $pause }}
      # SIGTERM makes a router refuse new requests, so first let the Service stop sending them.
      lifecycle: {preStop: {sleep: {seconds: {{ $pause }}}}}
      {{- end }}
      resources: {{ if eq .service "worker" }}{{ include "octavo.worker.resources" . }}{{ else }}{{ toJson .own.resources }}{{ end }}
      securityContext: {{ include "octavo.securityContext" . }}
      volumeMounts: {{- include "octavo.volumeMounts" . | nindent 8 }}
  volumes: {{- include "octavo.volumes" . | nindent 4 }}
{{- end }}

{{- define "octavo.httpPort" -}}
{{ get (dict "router" 8000 "scheduler" 8001 "worker" 8002) .service }}
{{- end }}

{{- define "octavo.podMetadata" -}}
labels:
  {{- include "octavo.labels" . | nindent 2 }}
  {{- with .replicaLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- with .own.podLabels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- with merge dict (.own.podAnnotations | default dict) (.annotations | default dict) }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "octavo.podSettings" -}}
# Or a Service named octavo would set OCTAVO_PORT to tcp://..., which is also a flag's variable.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext: {{ include "octavo.overlay" (list .Values.podSecurityContext .own.podSecurityContext) }}
{{- with .own.serviceAccountName | default .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with pick .own "nodeSelector" "tolerations" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "schedulerName" }}
{{ toYaml . }}
{{- end }}
{{- if and (eq (toString .own.device) "cuda") (not (hasKey .own "tolerations")) }}
tolerations:
  {{- range list "nvidia.com/gpu" .own.gpuResource | uniq }}
  - {key: {{ . }}, operator: Exists, effect: NoSchedule}
  {{- end }}
{{- end }}
{{- end }}

{{/*
The pod's affinity. Unless its values place it otherwise, it prefers a node and a zone without its
like. A topology constraint would not do: that passes over every node that has no zone label.
*/}}
{{- define "octavo.spreading" -}}
{{- $affinity := deepCopy (.own.affinity | default dict) }}
{{- $placed := or $affinity.podAntiAffinity .own.topologySpreadConstraints .replica }}
{{- if and (dig "spread" true .own) (not $placed) }}
{{- $peers := dict "matchLabels" (include "octavo.selector" . | fromYaml) }}
{{- $terms := list }}
{{- range $key, $weight := dict "kubernetes.io/hostname" 100 "topology.kubernetes.io/zone" 50 }}
{{- $terms = append $terms (dict "weight" $weight "podAffinityTerm" (dict "topologyKey" $key "labelSelector" $peers)) }}
{{- end }}
{{- $_ := set $affinity "podAntiAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" $terms) }}
{{- end }}
{{- with $affinity -}}
affinity: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "octavo.securityContext" -}}
{{ include "octavo.overlay" (list .Values.securityContext .own.securityContext) }}
{{- end }}

{{/* As JSON, the first map with the second's keys laid over it. Either may be absent. */}}
{{- define "octavo.overlay" -}}
{{ mergeOverwrite (first . | default dict | deepCopy) (last . | default dict | deepCopy) | toJson }}
{{- end }}

{{- define "octavo.image" -}}
{{- $image := .Values.image -}}
{{- $name := ternary $image.worker $image.core (eq .service "worker") -}}
{{- $tag := (.own.image).tag | default $image.tag | default .Chart.AppVersion -}}
{{ include "octavo.inRegistry" (list . $name) }}:{{ $tag }}{{ with (.own.image).digest }}@{{ . }}{{ end }}
{{- end }}

{{/* Takes (root, an image's name). */}}
{{- define "octavo.inRegistry" -}}
{{ list (trimSuffix "/" (first .).Values.image.registry) (last .) | compact | join "/" }}
{{- end }}

{{/* How a service finds the others, and proves that it is one of them. */}}
{{- define "octavo.fleetEnv" -}}
- name: OCTAVO_INTERNAL_TOKEN
  valueFrom: {secretKeyRef: {name: {{ include "octavo.tokenSecret" . | quote }}, key: token}}
{{- if ne .service "scheduler" }}
- name: OCTAVO_SCHEDULER_ADDRESS
  value: {{ .Values.schedulerAddress | default (printf "%s-scheduler:50052" (include "octavo.fleet" .)) | quote }}
{{- if .Values.internal.tlsSecret }}
- {name: OCTAVO_INTERNAL_TLS_CA, value: /etc/octavo/internal/ca.crt}
- {name: OCTAVO_INTERNAL_TLS_NAME, value: {{ .Values.internal.tlsName | quote }}}
{{- end }}
{{- end }}
{{- if and .Values.internal.tlsSecret (eq .service "scheduler") }}
- {name: OCTAVO_INTERNAL_TLS_CERT, value: /etc/octavo/internal/tls.crt}
- {name: OCTAVO_INTERNAL_TLS_KEY, value: /etc/octavo/internal/tls.key}
{{- else if and .Values.internal.rankTlsSecret (eq .service "worker") }}
- {name: OCTAVO_INTERNAL_TLS_CERT, value: /etc/octavo/ranks/tls.crt}
- {name: OCTAVO_INTERNAL_TLS_KEY, value: /etc/octavo/ranks/tls.key}
{{- end }}
{{- if and (ne .service "worker") (include "octavo.redisSecret" .) }}
- name: OCTAVO_REDIS_URL
  valueFrom: {secretKeyRef: {name: {{ include "octavo.redisSecret" . | quote }}, key: url}}
{{- end }}
{{- end }}

{{/*
/health/live answers while a service works at all, /health while it can take requests. A worker has
started once it is ready, which bounds a load that hangs. A router is ready once it has a
scheduler: with no worker it must still be reached, to say so and to count the calls that wait.
*/}}
{{- define "octavo.probes" -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .own.tlsSecret) -}}
startupProbe:
  httpGet: {path: {{ ternary "/health" "/health/live" (eq .service "worker") }}, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div (add1 .own.startupSeconds) 2 }}
readinessProbe:
  httpGet: {path: {{ ternary "/health/ready" "/health" (eq .service "router") }}, port: http, scheme: {{ $scheme }}}
  {{- with .readyAfterSeconds }}
  initialDelaySeconds: {{ . }}
  {{- end }}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 3
livenessProbe:
  httpGet: {path: /health/live, port: http, scheme: {{ $scheme }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{- define "octavo.volumeMounts" -}}
{{- range $path, $volume := include "octavo.ownVolumes" . | fromYaml }}
- {name: {{ $volume.name }}, mountPath: {{ $path }}}
{{- end }}
{{- with .own.volumeMounts }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end }}

{{- define "octavo.volumes" -}}
{{- range include "octavo.ownVolumes" . | fromYaml }}
{{- if gt (len .) 1 }}{{/* one with only a name comes from its StatefulSet */}}
- {{ toJson . }}
{{- end }}
{{- end }}
{{- with .own.volumes }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end }}

{{/* The chart's own volumes, by the path at which each is mounted. */}}
{{- define "octavo.ownVolumes" -}}
/tmp: {name: tmp, emptyDir: {}}
{{- with .Values.internal.tlsSecret }}
/etc/octavo/internal:
  name: internal-tls
  secret:
    secretName: {{ quote . }}
    {{- if ne $.service "scheduler" }}
    items: [{key: ca.crt, path: ca.crt}] # only schedulers get the private key
    {{- end }}
{{- end }}
{{- if and .Values.internal.rankTlsSecret (eq .service "worker") }}
/etc/octavo/ranks: {name: rank-tls, secret: {secretName: {{ quote .Values.internal.rankTlsSecret }}}}
{{- end }}
{{- with .own.tlsSecret }}
/etc/octavo/public: {name: public-tls, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- with .own.apiKeysFileSecret }}
# A whole folder, since the kubelet never updates a file that is mounted by subPath.
/etc/octavo/keys: {name: keys, secret: {secretName: {{ quote . }}, items: [{key: keys.yaml, path: keys.yaml}]}}
{{- end }}
{{- if eq .service "worker" }}
# Ranks talk through /dev/shm, which by default holds 64 MB.
/dev/shm: {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .own.sharedMemory }}}}
/cache: {{- include "octavo.cacheVolume" . | nindent 2 }}
{{- if (.own.kv).diskGiB }}
/kv: {{ include "octavo.kvVolume" . }}
{{- end }}
{{- end }}
{{- end }}
