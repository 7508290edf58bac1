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
      # In here it would see no GPU and no run.
      GPUWARD_COLLECTOR__ENABLED: "false"
    volumes:
      - /etc/gpuward:/etc/gpuward:ro
      - bot-state:/var/lib/gpuward
    tmpfs: [/tmp]

  collector:
    <<: *shared
    entrypoint: [gpuward-collector]
    user: "0:0"
    # The driver reports the host's pids, and the node is named after the host.
    pid: host
    uts: host
    cap_add:
      - SYS_PTRACE       # follow other users' processes in /proc
      - DAC_READ_SEARCH  # list their open files and read their environment
      - SETUID           # open their files with their own rights
      - SETGID
      - KILL             # cancel their runs
    # The default profiles forbid looking at, or signalling, a process outside the container.
    security_opt: ["no-new-privileges:true", "apparmor:unconfined", "label:disable"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, utility]}
    # The image's check is the bot's. A silent collector raises node_down instead.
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
      # Add each folder that runs write to, under its own name: a save is verified after the run
      # has exited, when /proc no longer leads to it. rslave brings in later mounts.
      - /home:/home:ro,rslave

volumes:
  bot-state:
  collector-state:
