{{- $persistence := .Values.bot.persistence }}
{{- if and $persistence.enabled (not $persistence.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "gpuward.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuward.labels" (list . "bot") | nindent 4 }}
  annotations:
    # The history survives `helm uninstall`, and a release of the same name takes it over.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $persistence.size | quote }}
{{- end }}
