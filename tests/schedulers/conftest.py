from tests.support.clusters import grid_engine, slurm

__all__ = ["grid_engine", "slurm"]
