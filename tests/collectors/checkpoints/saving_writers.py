"""Runs real writers, and records in looks.json how each stage of their saves is judged."""

import json
import os
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from collectors.checkpoints.scan import CheckpointScanner

looks = defaultdict(list)


def look(case):
    found = CheckpointScanner().scan([Path(case).absolute()], now=time.time() + 100_000)
    looks[case].append(any(each.complete for each in found))


def weights():
    time.sleep(0.05)  # file times are coarse, and a training step lies between two saves
    return {str(number): torch.rand(3000) for number in range(4)}


def save_twice(case, folder, save=dcp.save):
    class Planner(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            look(case)
            return super().resolve_data(item)

    class Writer(dcp.FileSystemWriter):
        def finish(self, *arguments, **options):
            look(case)
            super().finish(*arguments, **options)

    dcp.save(weights(), checkpoint_id=f"{case}/{folder}")
    save(weights(), storage_writer=Writer(f"{case}/{folder}"), planner=Planner())
    look(case)


def save_twice_on_two_ranks(rank):
    class Writer(dcp.FileSystemWriter):
        def write_data(self, *arguments):
            for turn in range(2):
                if turn == rank:
                    written = super().write_data(*arguments)
                dist.barrier()
                look("ranks")
                dist.barrier()
            return written

    store = dist.FileStore("store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    dcp.save(weights(), checkpoint_id="ranks/ckpt")
    dcp.save(weights(), storage_writer=Writer("ranks/ckpt"))
    look("ranks")
    dist.barrier()
    dist.destroy_process_group()


def save_with_accelerate():
    from unittest import mock

    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    real_save = torch.save

    def save(*arguments):
        real_save(*arguments)
        look("accelerate")

    for _ in range(2):
        time.sleep(0.05)
        with mock.patch("torch.save", save):
            accelerator.save_state("accelerate/step_5")


def save_with_orbax():
    import numpy as np
    import orbax.checkpoint as ocp
    from orbax.checkpoint._src.path.atomicity import CommitFileTemporaryPath

    class InPlace(CommitFileTemporaryPath):
        async def finalize(self, *arguments, **options):
            if self.get_final().name == "5":
                look("orbax")
            await super().finalize(*arguments, **options)

    options = ocp.CheckpointManagerOptions(temporary_path_class=InPlace)
    with ocp.CheckpointManager(Path("orbax").absolute(), options=options) as manager:
        manager.save(5, args=ocp.args.StandardSave({"weights": np.ones(9)}))
    look("orbax")


if __name__ == "__main__":
    if (child := os.fork()) == 0:
        try:
            save_twice_on_two_ranks(1)
        finally:
            os._exit(0)
    save_twice_on_two_ranks(0)
    os.waitpid(child, 0)
    save_twice("in-place", "ckpt")
    save_twice("nested", "step_5/model")
    save_twice("async", "ckpt", lambda *given, **named: dcp.async_save(*given, **named).result())
    save_with_accelerate()
    save_with_orbax()
    Path("looks.json").write_text(json.dumps(looks))
