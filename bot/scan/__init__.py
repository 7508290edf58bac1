"""Works out and reports the results of `gpuward scan`: who uses which GPUs."""
