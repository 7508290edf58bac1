apiVersion: v1
kind: Service
metadata:
  name: {{ include "gpuward.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuward.labels" (list . "bot") | nindent 4 }}
  {{- with .Values.bot.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.bot.service.type }}
  selector: {{- include "gpuward.selector" (list . "bot") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.bot.service.port }}, targetPort: http}
