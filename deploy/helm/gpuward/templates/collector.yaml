{{- $name := include "gpuward.name" . }}
{{- $collector := .Values.collector }}
{{- $settings := include "gpuward.collectorSettings" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-collector
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuward.labels" (list . "collector") | nindent 4 }}
spec:
  updateStrategy: {{- toYaml $collector.updateStrategy | nindent 4 }}
  selector:
    matchLabels: {{- include "gpuward.selector" (list . "collector") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuward.labels" (list . "collector") | nindent 8 }}
        {{- with $collector.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        # Settings are read once, so a change must replace the pods.
        checksum/settings: {{ list $settings .Values.tokens.link | toJson | sha256sum | quote }}
        {{- with $collector.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "gpuward.podFields" (list . "collector") | nindent 6 }}
      {{- if not (or $collector.nodeSelector $collector.affinity) }}
      nodeSelector:
        nvidia.com/gpu.present: "true"
      {{- end }}
      {{- with include "gpuward.runtimeClass" . }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      # The driver reports the node's pids.
      hostPID: true
      containers:
        - name: collector
          image: {{ include "gpuward.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [gpuward-collector, --alive-file, /tmp/alive]
          # `kubectl describe` then shows which setting was wrong.
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- toYaml $collector.securityContext | nindent 12 }}
          resources: {{- toYaml $collector.resources | nindent 12 }}
          env:
            # NVIDIA's runtime then provides NVML for every GPU, though the pod is granted none.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            - {name: GPUWARD_CONFIG, value: /etc/gpuward/config.toml}
            - {name: GPUWARD_COLLECTOR__STATE_DIR, value: /var/lib/gpuward-collector}
            - name: GPUWARD_COLLECTOR__NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- /* With NATS, collector.token is the token of NATS and not of the bot. */}}
            {{- if not (regexMatch "(?m)^ *bot_url = \"(nats|tls)://" $settings) }}
            - name: GPUWARD_COLLECTOR__TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "gpuward.linkSecret" . | quote }}, key: token}
            {{- end }}
            {{- with $collector.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          startupProbe:
            exec:
              command: [test, -e, /tmp/alive]
            {{- with $collector.startupProbe }}{{ toYaml . | nindent 12 }}{{ end }}
          # The collector creates the file every 5 seconds. So this fails if it has stood still
          # since the previous probe.
          livenessProbe:
            exec:
              command: [rm, /tmp/alive]
            {{- with $collector.livenessProbe }}{{ toYaml . | nindent 12 }}{{ end }}
          volumeMounts:
            - {name: settings, mountPath: /etc/gpuward/config.toml, subPath: config.toml, readOnly: true}
            - {name: state, mountPath: /var/lib/gpuward-collector}
            - {name: tmp, mountPath: /tmp}
            {{- with $collector.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: settings
          secret: {secretName: {{ $name }}-collector}
        - name: state
          hostPath: {path: {{ quote $collector.stateHostPath }}, type: DirectoryOrCreate}
        # In memory, so that the probe does not fail when the node's disk is full.
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
        {{- with $collector.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
