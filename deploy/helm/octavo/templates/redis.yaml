{{- if .Values.redis.enabled }}
{{- with merge (dict "service" "redis" "own" .Values.redis) . }}
{{- $name := include "octavo.redisSecret" . }}
{{- $password := include "octavo.keptSecret" (list . $name "password") }}
{{- $ping := list "redis-cli" "-e" "-h" (ternary "::1" "127.0.0.1" (contains ":" .Values.listenAddress)) "-p" "6379" "ping" }}
# One pod that saves nothing: the index is a hint, and schedulers fill an empty one again.
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # two at once would each hold a part of the index
  selector:
    matchLabels: {{- include "octavo.selector" . | nindent 6 }}
  template:
    metadata: {{- include "octavo.podMetadata" . | nindent 6 }}
    spec:
      {{- include "octavo.podSettings" . | nindent 6 }}
      {{- with .own.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      containers:
        - name: redis
          image: {{ ternary (include "octavo.inRegistry" (list . .own.image)) .own.image (.own.fromRegistry | default false) | quote }}
          command: [redis-server]
          args: [
            --bind, {{ quote .Values.listenAddress }}, --port, "6379",
            --requirepass, $(REDISCLI_AUTH), --save, "", --maxmemory, {{ quote .own.maxMemory }}
          ]
          ports:
            - {name: redis, containerPort: 6379}
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: {{ $name }}, key: password}}
          startupProbe:
            exec: {command: {{ toJson $ping }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 30
          readinessProbe:
            exec: {command: {{ toJson $ping }}}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: {{ toJson $ping }}}
            timeoutSeconds: 5
          resources: {{ toJson .own.resources }}
          securityContext: {{ include "octavo.securityContext" . }}
---
apiVersion: v1
kind: Service
metadata: {{- include "octavo.metadata" . | nindent 2 }}
spec:
  selector: {{- include "octavo.selector" . | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: v1
kind: Secret
metadata: {{- include "octavo.metadata" . | nindent 2 }}
data:
  password: {{ b64enc $password }}
  url: {{ printf "redis://:%s@%s:6379" $password $name | b64enc }}
{{- end }}
{{- end }}
