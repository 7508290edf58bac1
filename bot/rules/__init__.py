"""The rules. Each reads state and returns a finding; none writes, waits or sends."""
