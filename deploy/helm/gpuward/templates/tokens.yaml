{{- $tokens := .Values.tokens }}
{{- if and $tokens.existingSecret (or $tokens.slackBot $tokens.slackApp) }}
{{- fail "Set tokens.existingSecret, or tokens.slackBot and tokens.slackApp, but not both." }}
{{- end }}
{{- if and $tokens.existingLinkSecret $tokens.link }}
{{- fail "Set tokens.existingLinkSecret or tokens.link, but not both." }}
{{- end }}
{{- if and $tokens.slackApp (not $tokens.slackBot) }}
{{- fail "tokens.slackApp is set without tokens.slackBot. Set both, or neither." }}
{{- end }}
{{- /* The schema does not check these, since its error would print the token. */}}
{{- if and $tokens.slackBot (not (hasPrefix "xox" (trim $tokens.slackBot))) }}
{{- fail "tokens.slackBot must be the bot token, which starts with xoxb-." }}
{{- end }}
{{- if and $tokens.slackApp (not (hasPrefix "xapp-" (trim $tokens.slackApp))) }}
{{- fail "tokens.slackApp must be the app-level token, which starts with xapp-." }}
{{- end }}
{{- if $tokens.slackBot }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "gpuward.name" . }}-slack
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuward.labels" (list . "bot") | nindent 4 }}
data:
  SLACK_BOT_TOKEN: {{ $tokens.slackBot | b64enc | quote }}
  {{- with $tokens.slackApp }}
  SLACK_APP_TOKEN: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
{{- if not $tokens.existingLinkSecret }}
{{- $name := include "gpuward.linkSecret" . }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" "" | b64dec }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuward.labels" (list . "bot") | nindent 4 }}
data:
  token: {{ coalesce $tokens.link $installed (randAlphaNum 48) | b64enc | quote }}
{{- end }}
