"""Samples this node's GPUs through NVML."""
