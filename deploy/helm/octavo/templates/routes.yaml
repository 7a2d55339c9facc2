{{/* Ways in from outside the cluster. Over HTTP only the API is published: /metrics asks for no key. */}}

{{/* The start of an Ingress. The context has its `host`, `protocol` and own `annotations`. */}}
{{- define "octavo.ingress" -}}
{{- $ingress := .own.ingress }}
{{- $annotations := dict }}
{{- /* ingress-nginx would hold a stream's tokens back, end a call that waits a minute, and refuse a body of 1 MB. */}}
{{- range $key, $value := dict
  "backend-protocol" (print .protocol (ternary "" "S" (empty .own.tlsSecret)))
  "proxy-buffering" "off"
  "proxy-read-timeout" "3600"
  "proxy-send-timeout" "3600"
  "proxy-body-size" "96m"
}}
{{- $_ := set $annotations (print "nginx.ingress.kubernetes.io/" $key) $value }}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "octavo.metadata" . | nindent 2 }}
  annotations: {{ include "octavo.overlay" (list $annotations .annotations) }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls: [{hosts: [{{ quote $.host }}], secretName: {{ quote . }}}]
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range .paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend: {service: {name: {{ include "octavo.name" $ }}-router, port: {name: {{ lower $.protocol }}}}}
          {{- end }}
{{- end }}

{{- if .Values.router.enabled }}
{{- with merge (dict "service" "router" "own" .Values.router) . }}
{{- $name := printf "%s-router" (include "octavo.name" .) }}
{{- $api := list "/v1" "/v2" "/rerank" "/score" "/tokenize" "/detokenize" "/tokenizer_info" "/explain" "/health" "/version" }}
{{- $paths := concat $api (.own.extraPaths | default list) | uniq }}

{{- $ingress := .own.ingress | default dict }}
{{- if $ingress.enabled }}
{{- if eq ($ingress.host | default "") ($ingress.grpcHost | default "") }}
{{- fail "Set router.ingress.host, router.ingress.grpcHost, or each to a name of its own." }}
{{- end }}
{{- if $ingress.host }}
---
{{ include "octavo.ingress" (merge (dict "host" $ingress.host "protocol" "HTTP" "paths" $paths "annotations" $ingress.annotations) .) }}
{{- end }}
{{- if $ingress.grpcHost }}
{{- if not $ingress.tlsSecret }}
{{- fail "With router.ingress.grpcHost, set router.ingress.tlsSecret: an Ingress offers HTTP/2 only with TLS." }}
{{- end }}
---
{{ include "octavo.ingress" (merge (dict "name" (print $name "-grpc") "host" $ingress.grpcHost "protocol" "GRPC" "paths" (list "/") "annotations" $ingress.grpcAnnotations) .) }}
{{- end }}
{{- end }}

{{- $gateway := .own.gateway | default dict }}
{{- if $gateway.enabled }}
{{- if not $gateway.parentRefs }}
{{- fail "Set router.gateway.parentRefs to the Gateway that the routes attach to, such as [{name: public}]." }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  parentRefs: {{ toJson $gateway.parentRefs }}
  {{- with $gateway.host }}
  hostnames: [{{ quote . }}]
  {{- end }}
  rules:
    {{- range chunk 8 $paths }}{{/* before Gateway API 1.2, a rule holds at most 8 */}}
    - matches:
        {{- range . }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      backendRefs: [{name: {{ $name }}, port: {{ $.Values.router.service.httpPort }}}]
      timeouts: {request: 0s} # none; Envoy would end a stream after 15 s
    {{- end }}
{{- if $gateway.grpcHost }}
{{- if or (not $gateway.host) (eq $gateway.host $gateway.grpcHost) }}
{{- fail "With router.gateway.grpcHost, set router.gateway.host to another name: a Gateway may refuse two kinds of route for one." }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  parentRefs: {{ toJson $gateway.parentRefs }}
  hostnames: [{{ quote $gateway.grpcHost }}]
  rules:
    - backendRefs: [{name: {{ $name }}, port: {{ .own.service.grpcPort }}}]
{{- end }}
{{- end }}
{{- end }}
{{- end }}
