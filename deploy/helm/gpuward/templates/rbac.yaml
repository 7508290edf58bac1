{{- range $part := list "bot" "collector" }}
{{- $account := printf "%s-%s" (include "gpuward.name" $) $part }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuward.labels" (list $ $part) | nindent 4 }}
{{- if $.Values.rbac.create }}
{{- /* With the namespace in its name, releases in two namespaces do not share a role. */}}
{{- $role := printf "%s:%s" $.Release.Namespace $account }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $role }}
  labels: {{- include "gpuward.labels" (list $ $part) | nindent 4 }}
rules: {{- include (printf "gpuward.%sRules" $part) $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $role }}
  labels: {{- include "gpuward.labels" (list $ $part) | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
