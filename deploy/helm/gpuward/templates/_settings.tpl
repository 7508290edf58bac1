{{/* Fails on a setting that the chart decides, since it would otherwise be ignored in silence. */}}
{{- define "gpuward.checkSettings" -}}
{{- $instead := dict
    "server.listen" "Set bot.listenHost or bot.service.port."
    "server.state_dir" "Set bot.persistence."
    "server.token" "Set tokens.link or tokens.existingLinkSecret."
    "collector.state_dir" "Set collector.stateHostPath."
    "collector.node" "Each collector has the name of its node."
    "collector.enabled" "The bot's own collector watches the cluster's pods."
    "collector.poll_scheduler" "The bot's own collector watches the cluster's pods." -}}
{{- range $setting, $advice := $instead -}}
{{- $path := splitList "." $setting -}}
{{- if hasKey (get $.Values.settings (first $path) | default dict) (last $path) -}}
{{- fail (printf "Remove settings.%s, which the chart sets. %s" $setting $advice) -}}
{{- end -}}
{{- if and (eq (first $path) "collector") (hasKey $.Values.collector.settings (last $path)) -}}
{{- fail (printf "Remove collector.settings.%s, which the chart sets. %s" (last $path) $advice) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* The bot's settings file. Its collector's name is fixed, or each new pod would be a new node. */}}
{{- define "gpuward.botSettings" -}}
{{- $defaults := dict "collector" (dict "scheduler" "kubernetes" "node" (include "gpuward.name" .)) -}}
{{- mergeOverwrite $defaults (deepCopy .Values.settings) | toToml -}}
{{- end -}}

{{/* The nodes' settings file. It has only their own section, so none of the bot's secrets. */}}
{{- define "gpuward.collectorSettings" -}}
{{- $service := printf "%s://%s.%s.svc:%d" (include "gpuward.scheme" .) (include "gpuward.name" .)
    .Release.Namespace (int .Values.bot.service.port) -}}
{{- $defaults := dict "scheduler" "kubernetes" "bot_url" $service -}}
{{- $shared := .Values.settings.collector | default dict | deepCopy -}}
{{- dict "collector" (mergeOverwrite $defaults $shared .Values.collector.settings) | toToml -}}
{{- end -}}
