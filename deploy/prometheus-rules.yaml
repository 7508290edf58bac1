# Example Prometheus alerting rules for gpuward's own health. They expect a scrape job named gpuward.
# Add this file to `rule_files`, and send these alerts by a route that does not depend on the bot.
groups:
  - name: gpuward
    rules:
      - alert: GpuwardDown
        expr: up{job="gpuward"} == 0 or absent(up{job="gpuward"})
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: gpuward cannot be scraped, so no run is being watched.
          description: Its open alerts lapse in Alertmanager after 5 minutes, without having recovered.

      # A failing receiver has its own rule below, which names it.
      - alert: GpuwardUnhealthy
        expr: gpuward_check_ok{check!="receivers"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: gpuward's {{ $labels.check }} check is failing.
          description: Run `gpuward doctor` on the bot's machine.

      - alert: GpuwardReceiverFailing
        expr: gpuward_receiver_up == 0 or gpuward_receiver_undelivered_age_seconds > 60
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: gpuward cannot deliver alerts to the receiver {{ $labels.receiver }}.
          description: Run `gpuward doctor --send-test` on the bot's machine.

      - alert: GpuwardSourcesFailing
        expr: gpuward_failing_sources > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: gpuward's collectors keep failing to read some GPUs, files or a scheduler.
          description: Run `gpuward doctor` on the bot's machine to list them.

      - alert: GpuwardRestarting
        expr: changes(process_start_time_seconds{job="gpuward"}[30m]) > 3
        labels:
          severity: warning
        annotations:
          summary: gpuward has restarted more than three times in 30 minutes.
          description: Read the bot's log.
