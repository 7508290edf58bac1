{{/* The name of the bot's objects, and the prefix of all others. It leaves room for a suffix. */}}
{{- define "gpuward.name" -}}
{{- $name := ternary .Release.Name (printf "%s-gpuward" .Release.Name) (contains "gpuward" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- define "gpuward.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{- if contains ":" (base .Values.image.repository) -}}
{{- if .Values.image.tag -}}
{{- fail "image.repository already has a tag or a digest. Remove it, or leave image.tag empty." -}}
{{- end -}}
{{- .Values.image.repository -}}
{{- else -}}
{{- printf "%s%s%s" .Values.image.repository (ternary "@" ":" (hasPrefix "sha256:" $tag)) $tag -}}
{{- end -}}
{{- end -}}

{{/* The next three take a list of the root context and "bot" or "collector". */}}
{{- define "gpuward.selector" -}}
app.kubernetes.io/name: gpuward
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "gpuward.labels" -}}
{{- $root := first . -}}
{{ include "gpuward.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* The fields that both kinds of pod have. */}}
{{- define "gpuward.podFields" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (last .) -}}
serviceAccountName: {{ include "gpuward.name" $root }}-{{ last . }}
# A Service named gpuward would add variables such as GPUWARD_PORT, which look like settings.
enableServiceLinks: false
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $field := list "nodeSelector" "affinity" "tolerations" "priorityClassName" }}
{{- with get $values $field }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "gpuward.linkSecret" -}}
{{- .Values.tokens.existingLinkSecret | default (printf "%s-link" (include "gpuward.name" .)) -}}
{{- end -}}

{{- define "gpuward.scheme" -}}
{{- if dig "server" "tls_cert" "" .Values.settings -}} https {{- else -}} http {{- end -}}
{{- end -}}

{{- define "gpuward.runtimeClass" -}}
{{- if ne .Values.collector.runtimeClassName "auto" -}}
{{- .Values.collector.runtimeClassName -}}
{{- else if lookup "node.k8s.io/v1" "RuntimeClass" "" "nvidia" -}}
nvidia
{{- end -}}
{{- end -}}
