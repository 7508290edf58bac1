"""A real DDP training on the CPU, for torchrun, in which any rank can be made to hang.

Rank N hangs for as long as the file `sleep-N`, `loop-N` or `loader-N` is in its working folder.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

RANK = int(os.environ["RANK"])


def wait_for_lock():
    while Path(f"sleep-{RANK}").exists():
        time.sleep(0.5)


def shuffle(items):
    return sorted(items, key=lambda item: item * 7919 % 101)


def search_forever():
    while Path(f"loop-{RANK}").exists():
        shuffle(range(100))
        sum(number * number for number in range(200))


def read_shard():
    while Path(f"loader-{RANK}").exists():
        time.sleep(0.5)


class Samples(Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        read_shard()
        return torch.randn(8)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=0)
    workers = parser.parse_args().workers
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    loader = DataLoader(Samples(), batch_size=4, num_workers=workers)
    Path(f"pid-{RANK}").write_text(str(os.getpid()))
    for step, batch in enumerate(loader, start=1):
        wait_for_lock()
        search_forever()
        loss = model(batch).square().mean()
        loss.backward()
        dist.all_reduce(loss.detach())
        if RANK == 0:
            print(f"step {step}/{len(loader)} loss {loss.item():.4f}", flush=True)
        time.sleep(0.05)


if __name__ == "__main__":
    main()
