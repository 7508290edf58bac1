# The bot, and a collector for this machine's GPUs. See docs/deploy.md.
name: gpuward

x-shared: &shared
  build: ..
  restart: unless-stopped
  cap_drop: [ALL]

services:
  bot:
    <<: *shared
    init: true
    read_only: true
    security_opt: ["no-new-privileges:true"]
    ports: ["8765:8765"]
    env_file:
      - {path: /etc/gpuward/bot.env, required: false}
    environment:
      GPUWARD_CONFIG: /etc/gpuward/config.toml
      # In this container, the bot's built-in collector would see no GPU and no run.
      GPUWARD_COLLECTOR__ENABLED: "false"
    volumes:
      - /etc/gpuward:/etc/gpuward:ro
      - bot-state:/var/lib/gpuward
    tmpfs: [/tmp]

  collector:
    <<: *shared
    entrypoint: [gpuward-collector]
    user: "0:0"
    # Share the host's pids, which the driver reports, and its host name, which names the node.
    pid: host
    uts: host
    cap_add:
      - SYS_PTRACE       # follow other users' processes in /proc
      - DAC_READ_SEARCH  # list those processes' open files and read their environment
      - SETUID           # open a run's files with its owner's rights (with SETGID)
      - SETGID
      - KILL             # signal other users' runs, to cancel them
    # The default AppArmor and SELinux profiles forbid inspecting or signalling a process outside
    # the container.
    security_opt: ["no-new-privileges:true", "apparmor:unconfined", "label:disable"]
    # With this way of asking for GPUs, `systemctl daemon-reload` can take them away until the
    # container is restarted. Add compose.cdi.yaml, which replaces it, if your Docker supports CDI.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, utility]}
    # The image's health check tests the bot. If a collector goes silent, the bot fires node_down.
    healthcheck:
      disable: true
    env_file:
      - {path: /etc/gpuward/collector.env, required: false}
    environment:
      GPUWARD_CONFIG: /etc/gpuward/config.toml
      GPUWARD_COLLECTOR__STATE_DIR: /var/lib/gpuward-collector
    volumes:
      - /etc/gpuward:/etc/gpuward:ro
      - /etc/passwd:/etc/passwd:ro
      - collector-state:/var/lib/gpuward-collector
      # Mount each folder that runs write to, at the same path as on the host. A save is verified
      # after the run has exited, when its folder can no longer be reached through /proc.
      # rslave makes file systems that the host mounts later appear in the container.
      - /home:/home:ro,rslave

volumes:
  bot-state:
  collector-state:
