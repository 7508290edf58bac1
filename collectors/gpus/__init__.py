"""Reading GPUs."""
