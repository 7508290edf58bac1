{{- include "gpuward.checkSettings" . }}
# The settings are Secrets, because some hold credentials, such as a receiver's URL.
{{- range $part := list "bot" "collector" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "gpuward.name" $ }}-{{ $part }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuward.labels" (list $ $part) | nindent 4 }}
data:
  config.toml: {{ include (printf "gpuward.%sSettings" $part) $ | b64enc }}
{{- end }}
