apiVersion: v2
name: gpuward
description: Watches GPU training runs, tells their owners in Slack, and saves a run before stopping it.
type: application
version: 0.1.0
appVersion: 0.1.0
# The field appArmorProfile needs 1.30. "-0" admits versions such as 1.31.2-gke.1.
kubeVersion: ">=1.30.0-0"
