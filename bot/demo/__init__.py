"""`gpuward demo`: the real bot and collector watch toy trainers on simulated GPUs."""
