{{- $name := include "gpuward.name" . }}
{{- $bot := .Values.bot }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuward.labels" (list . "bot") | nindent 4 }}
spec:
  # Two bots would post every alert twice, so the old pod must end before the new one starts.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "gpuward.selector" (list . "bot") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuward.labels" (list . "bot") | nindent 8 }}
        {{- with $bot.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        # Settings are read once, so a change must replace the pod.
        checksum/settings: {{ list (include "gpuward.botSettings" .) .Values.tokens | toJson | sha256sum | quote }}
        {{- with $bot.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "gpuward.podFields" (list . "bot") | nindent 6 }}
      # With 10,000 nodes, closing their links and storing the state can take 20 seconds.
      terminationGracePeriodSeconds: 60
      containers:
        - name: bot
          image: {{ include "gpuward.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [gpuward, serve]
          # `kubectl describe` then shows which setting was wrong.
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- toYaml $bot.securityContext | nindent 12 }}
          resources: {{- toYaml $bot.resources | nindent 12 }}
          ports:
            - {name: http, containerPort: 8765}
          {{- if or .Values.tokens.existingSecret .Values.tokens.slackBot }}
          envFrom:
            - secretRef:
                name: {{ .Values.tokens.existingSecret | default (printf "%s-slack" $name) | quote }}
          {{- end }}
          env:
            - {name: HOME, value: /var/lib/gpuward}
            - {name: GPUWARD_CONFIG, value: /etc/gpuward/config.toml}
            - {name: GPUWARD_SERVER__STATE_DIR, value: /var/lib/gpuward}
            - {name: GPUWARD_SERVER__LISTEN, value: {{ printf "%s:8765" $bot.listenHost | quote }}}
            - name: GPUWARD_SERVER__TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "gpuward.linkSecret" . | quote }}, key: token}
            {{- with $bot.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          # No probe uses /healthz. That also fails while Slack is down or no node reports, and a
          # bot that is restarted or taken out of its Service for that could not recover.
          {{- range $probe := list "startupProbe" "readinessProbe" "livenessProbe" }}
          {{ $probe }}:
            httpGet: {path: /livez, port: http, scheme: {{ include "gpuward.scheme" $ | upper }}}
            {{- with get $bot $probe }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- end }}
          volumeMounts:
            - {name: settings, mountPath: /etc/gpuward/config.toml, subPath: config.toml, readOnly: true}
            - {name: state, mountPath: /var/lib/gpuward}
            - {name: tmp, mountPath: /tmp}
            {{- with $bot.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: settings
          secret: {secretName: {{ $name }}-bot}
        - name: state
          {{- if $bot.persistence.enabled }}
          persistentVolumeClaim: {claimName: {{ $bot.persistence.existingClaim | default $name | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- with $bot.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
