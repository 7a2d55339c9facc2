{{/* The pod of a router, a scheduler or a worker. Each of those adds its own `<service>.env`. */}}
{{- define "octavo.pod" -}}
{{- $http := get (dict "router" 8000 "scheduler" 8001 "worker" 8002) .service -}}
{{- $grpc := get (dict "router" 50051 "scheduler" 50052 "worker" 50053) .service -}}
{{- $pause := ternary 5 0 (eq .service "router") -}}
{{- $scheme := ternary "http" "https" (empty .own.tlsSecret) -}}
{{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString $http) "prometheus.io/scheme" $scheme -}}
metadata: {{- include "octavo.podMetadata" (merge (dict "annotations" $scrape) .) | nindent 2 }}
spec:
  {{- include "octavo.podSettings" . | nindent 2 }}
  terminationGracePeriodSeconds: {{ add $pause .own.drainSeconds 15 }}
  containers:
    - name: {{ .service }}
      image: {{ include "octavo.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: {{ prepend .own.args .service | toJson }}
      ports:
        - {name: http, containerPort: {{ $http }}}
        - {name: grpc, containerPort: {{ $grpc }}}
      env:
        - {name: OCTAVO_HOST, value: {{ .Values.listenAddress | quote }}}
        - {name: OCTAVO_PORT, value: {{ $http | quote }}}
        - {name: OCTAVO_GRPC_PORT, value: {{ $grpc | quote }}}
        - {name: OCTAVO_DRAIN_TIMEOUT, value: {{ int .own.drainSeconds | quote }}}
        {{- include "octavo.fleetEnv" . | nindent 8 }}
        {{- include (printf "octavo.%s.env" .service) . | nindent 8 }}
        {{- with .own.env }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- include "octavo.probes" . | nindent 6 }}
      {{- if $pause }}
      # SIGTERM makes a router refuse new requests, so first let the Service stop sending them.
      lifecycle: {preStop: {sleep: {seconds: {{ $pause }}}}}
      {{- end }}
      resources: {{ .resources | default .own.resources | toJson }}
      securityContext: {{ toJson .Values.securityContext }}
      volumeMounts:
        {{- range $path, $volume := include "octavo.volumes" . | fromYaml }}
        - {name: {{ $volume.name }}, mountPath: {{ $path }}}
        {{- end }}
        {{- with .own.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    {{- range include "octavo.volumes" . | fromYaml }}
    - {{ toJson . }}
    {{- end }}
    {{- with .own.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{- define "octavo.podMetadata" -}}
labels:
  {{- include "octavo.labels" . | nindent 2 }}
  {{- with .replica }}
  octavo/replica: {{ . }}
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
securityContext: {{ toJson .Values.podSecurityContext }}
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with pick .own "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "octavo.image" -}}
{{- $image := .Values.image -}}
{{- $name := ternary $image.worker $image.core (eq .service "worker") -}}
{{ list (trimSuffix "/" $image.registry) $name | compact | join "/" }}:{{ $image.tag | default .Chart.AppVersion }}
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
{{- if and (ne .service "worker") (include "octavo.redisSecret" .) }}
- name: OCTAVO_REDIS_URL
  valueFrom: {secretKeyRef: {name: {{ include "octavo.redisSecret" . | quote }}, key: url}}
{{- end }}
{{- end }}

{{/*
/health/live answers while a service works at all, /health while it can take requests. A worker has
started once it is ready, which bounds a load that hangs. A router is not held to that: it stays
unready for as long as there is no worker, and a restart would not bring one.
*/}}
{{- define "octavo.probes" -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .own.tlsSecret) -}}
startupProbe:
  httpGet: {path: {{ ternary "/health" "/health/live" (eq .service "worker") }}, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div (add1 .own.startupSeconds) 2 }}
readinessProbe:
  httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 3
livenessProbe:
  httpGet: {path: /health/live, port: http, scheme: {{ $scheme }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{/* The chart's own volumes, by the path at which each is mounted. */}}
{{- define "octavo.volumes" -}}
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
{{- with .own.tlsSecret }}
/etc/octavo/public: {name: public-tls, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- if eq .service "worker" }}
# Ranks talk through /dev/shm, which by default holds 64 MB.
/dev/shm: {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .own.sharedMemory }}}}
{{- if .own.cacheClaim }}
/cache: {name: cache, persistentVolumeClaim: {claimName: {{ quote .own.cacheClaim }}}}
{{- else }}
/cache: {name: cache, emptyDir: {}}
{{- end }}
{{- end }}
{{- end }}
