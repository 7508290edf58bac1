"""The clients of Slurm and Grid Engine, and the mapping of processes to their jobs."""
