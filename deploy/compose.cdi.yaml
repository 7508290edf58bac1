# Use this after compose.yaml to give the collector its GPUs through CDI. The runtime then knows of
# the devices, so `systemctl daemon-reload` does not take them away. See docs/deploy.md.
services:
  collector:
    deploy: !reset null
    devices: ["nvidia.com/gpu=all"]
