{{- define "octavo.router.env" -}}
{{- with .own.apiKeySecret }}
- name: OCTAVO_API_KEY
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: keys}}
{{- end }}
{{- if .own.apiKeysFileSecret }}
- {name: OCTAVO_API_KEYS_FILE, value: /etc/octavo/keys/keys.yaml}
{{- end }}
{{- with include "octavo.expectedModels" . | fromJsonArray }}
- {name: OCTAVO_EXPECTED_MODELS, value: {{ join " " . | quote }}}
{{- end }}
{{- if .own.tlsSecret }}
- {name: OCTAVO_SSL_CERTFILE, value: /etc/octavo/public/tls.crt}
- {name: OCTAVO_SSL_KEYFILE, value: /etc/octavo/public/tls.key}
{{- end }}
{{- end }}

{{- if .Values.router.enabled }}
{{- with merge (dict "service" "router" "own" .Values.router) . }}
{{ include "octavo.deployment" (merge (dict "envTemplate" "octavo.router.env") .) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "octavo.metadata" . | nindent 2 }}
  annotations: {{ toJson .own.service.annotations }}
spec:
  type: {{ .own.service.type }}
  selector: {{- include "octavo.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .own.service.httpPort }}
      targetPort: http
      appProtocol: {{ if .own.tlsSecret }}https{{ else }}http{{ end }}
    - name: grpc
      port: {{ .own.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ if .own.tlsSecret }}https{{ else }}kubernetes.io/h2c{{ end }}
{{- end }}
{{- end }}
