"""A home-made torch.distributed loop that saves through gpuward_hook.py.

Run it under torchrun, with gpuward_hook.py on PYTHONPATH. With --forking, each line on stdin starts
two ranks from this process instead, which spares every start the import of torch.
"""

import argparse
import json
import multiprocessing
import sys
import time
import uuid
from pathlib import Path

import torch
import torch._dynamo  # an optimizer's first use would import it, in every forked rank
import torch.distributed as dist
from gpuward_hook import SaveOnSigterm, latest_checkpoint

parser = argparse.ArgumentParser()
option = parser.add_argument
option("--output_dir", type=Path)
option("--steps", type=int, default=100_000)
option("--kill_wait", type=float)
option("--workers", type=int, default=0)
option("--stay_until", help="stay in the block until this file exists, for a late signal's sake")
option("--forking", action="store_true")
options = parser.parse_args()
torch.set_num_threads(1)


def say(line):
    sys.stdout.write(f"{line}\n")  # in one piece, since the ranks share a log
    sys.stdout.flush()


def any_rank(flag):
    flags = torch.tensor([int(flag)])
    dist.all_reduce(flags, op=dist.ReduceOp.MAX)
    return bool(flags.item())


def train(**group):
    """The weights at a step do not depend on how often the run was stopped on the way."""
    dist.init_process_group("gloo", **group)
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    noise = torch.Generator().manual_seed(rank)

    def save(folder):
        time.sleep(0.1 * rank)  # one rank is done well before the other
        parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(parts | {"noise": noise.get_state(), "step": step}, folder / f"rank{rank}.pt")

    done, folder = latest_checkpoint(options.output_dir)
    if folder:
        saved = torch.load(folder / f"rank{rank}.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        noise.set_state(saved["noise"])

    steps = range(done + 1, options.steps + 1)
    loader = torch.utils.data.DataLoader(steps, batch_size=None, num_workers=options.workers)
    settings = {"any_rank": any_rank, "total_steps": options.steps}
    if options.kill_wait is not None:
        settings["kill_wait"] = options.kill_wait
    with SaveOnSigterm(options.output_dir, save, **settings) as hook:
        for step in loader:
            optimizer.zero_grad()
            loss = (model(torch.randn(4, 8, generator=noise)) - 1).square().mean()
            loss.backward()
            optimizer.step()
            time.sleep(0.02)
            if rank == 0:
                say(f"step {step}/{options.steps} loss {loss.item():.4f}")
            if hook.should_stop(step):
                break
        if rank == 0:
            say(f"weights at {step}: {model.module.weight.tolist()}")
        while options.stay_until and not Path(options.stay_until).exists():
            time.sleep(0.02)
    model = None  # if it outlives the process group, gloo can deadlock as it is freed
    dist.destroy_process_group()


def fork_ranks(changes):
    vars(options).update(changes)
    group = {"init_method": Path(uuid.uuid4().hex).resolve().as_uri(), "world_size": 2}
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=train, kwargs=group | {"rank": rank}) for rank in range(2)]
    for rank in ranks:
        rank.start()
    say(f"pids {ranks[0].pid} {ranks[1].pid}")
    for rank in ranks:
        rank.join()
    say(f"exits {ranks[0].exitcode} {ranks[1].exitcode}")


if options.forking:
    for line in sys.stdin:
        fork_ranks(json.loads(line))
else:
    train()
