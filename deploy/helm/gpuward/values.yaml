# docs/helm.md explains how to install the chart.

# No image is published. Build the Dockerfile, and push it where the nodes can pull it.
image:
  repository: gpuward
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

tokens:
  # The Slack app's tokens, which the chart puts in a Secret. Without tokens, alerts go to the
  # bot's log.
  slackBot: ""
  slackApp: ""
  # Or the name of your own Secret, with the keys SLACK_BOT_TOKEN and SLACK_APP_TOKEN. Each of its
  # keys becomes a variable of the bot, so it can hold other secret settings too.
  existingSecret: ""
  # The token with which collectors connect to the bot. By default it is generated at the first
  # install, and kept across upgrades.
  link: ""
  # Or the name of your own Secret, with that token under the key `token`.
  existingLinkSecret: ""

# gpuward's settings: every section and key of config.example.toml, written as YAML. For example:
#   settings:
#     slack: {channel: "#gpu-alerts", admins: [you@example.com]}
#     rules: {idle: {after: 2h}}
settings: {}

bot:
  persistence:
    # If false, alerts, mutes and history are lost with the bot's pod.
    enabled: true
    size: 10Gi
    # Default: the cluster's default class. It must not be a network file system, since the state
    # is an SQLite database.
    storageClass: ""
    # The name of your own PersistentVolumeClaim, in place of the chart's.
    existingClaim: ""
  # "[::]" on a cluster whose pods have IPv6 addresses.
  listenHost: 0.0.0.0
  service:
    type: ClusterIP
    port: 8765
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    # Otherwise every start would make the bot's private files accessible to its group.
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  # The timing of the probes. The bot may take 10 minutes to start, to migrate a large database.
  startupProbe: {periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 300}
  readinessProbe: {periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
  livenessProbe: {periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

collector:
  # Keys of the section [collector] for the nodes alone. They override `settings.collector`.
  # `bot_url` is the bot's Service, unless it is set in either place.
  settings: {}
  # The container runtime that provides the driver's library. "auto" is the RuntimeClass `nvidia`
  # if the cluster has it. "" is the nodes' default runtime.
  runtimeClassName: auto
  # The folder on each node for records of cancels and restarts, which must outlast the pod.
  stateHostPath: /var/lib/gpuward-collector
  resources:
    requests: {cpu: 20m, memory: 128Mi}
  podSecurityContext:
    runAsUser: 0
    runAsGroup: 0
    seccompProfile: {type: RuntimeDefault}
    # The default AppArmor and SELinux profiles forbid inspecting or signalling a process outside
    # the container.
    appArmorProfile: {type: Unconfined}
    seLinuxOptions: {type: spc_t}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]
      add:
        - SYS_PTRACE       # follow other users' processes in /proc
        - DAC_READ_SEARCH  # list those processes' open files and read their environment
        - SETUID           # open a run's files with its owner's rights (with SETGID)
        - SETGID
        - KILL             # signal other users' runs, to save them
  # The timing of the probes. The liveness probe's period must be over 5 seconds.
  startupProbe: {periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 150}
  livenessProbe: {periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 4}
  # If both are empty, collectors run on the nodes with the label nvidia.com/gpu.present=true.
  nodeSelector: {}
  affinity: {}
  # Every taint is tolerated, since a node that was tainted for a fault still needs watching.
  tolerations:
    - operator: Exists
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 10%}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

rbac:
  # If false, the chart makes the two ServiceAccounts, and you grant their rights.
  create: true
  # If false, the bot may only read the cluster, so it cannot cancel, restart or drain.
  allowChanges: true
  # More rules for the bot's ClusterRole.
  extraBotRules: []
