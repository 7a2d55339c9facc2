{{- if .Values.router.enabled }}
{{- $own := pick .Values.router "image" "nodeSelector" "tolerations" "podSecurityContext" "securityContext" "serviceAccountName" }}
{{- with merge (dict "service" "test" "own" $own) . }}
{{- $router := .Values.router }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "octavo.metadata" . | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "octavo.podSettings" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      image: {{ include "octavo.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [python, -c, {{ .Files.Get "files/smoke_test.py" | toJson }}]
      env:
        - {name: SCHEME, value: http{{ if $router.tlsSecret }}s{{ end }}}
        - {name: ADDRESS, value: "{{ include "octavo.name" . }}-router:{{ $router.service.httpPort }}"}
        {{- with $router.testKeySecret | default $router.apiKeySecret }}
        - name: KEYS
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: keys}}
        {{- end }}
      resources:
        requests: {cpu: 100m, memory: 64Mi}
        limits: {memory: 128Mi}
      securityContext: {{ include "octavo.securityContext" . }}
{{- end }}
{{- end }}
