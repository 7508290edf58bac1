from tests.support.clusters import grid_engine, slurm
from tests.support.sshd import sshd

__all__ = ["grid_engine", "slurm", "sshd"]
