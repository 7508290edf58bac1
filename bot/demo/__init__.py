"""The real bot and collector, watching toy trainers on simulated GPUs."""
