"""Measure the time and memory that following a log takes.

Run `python -m benchmarks.logs`. It exits with 1 if a target is missed.
"""

import random
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from collectors.logs.follow import follow

MAX_S, MAX_MIB = 1.0, 20.0
HUGE_BYTES = 2 * 2**30
SLOW_PATTERN = r"(?P<step>(a|aa)+)$"
LAST = b"\nstep 99999/100000 loss 1.5\n"
# Lines that would make a backtracking expression quadratic.
AWKWARD = ["1", " ", "a", "a.", "1,", "1/", "|", "━", "[", "step ", "\x1b[", "5%|", "error ", "/a"]
AWKWARD += [" [00:01, 1it/s", "1it [00:01, 1it/s]", "epoch 1 total 0.5 "]


def steps(count: int) -> bytes:
    lines = (f"2026-01-01 10:00:00 step {n}/100000 loss 2.5 lr 3e-4\n" for n in range(count))
    return "".join(lines).encode()


def bars(count: int) -> bytes:
    draws = (f"\r 43%|████▎     | {n}/100000 [01:39<1:10:31,  2.31s/it]" for n in range(count))
    return "".join(draws).encode()


def attach(path: Path, patterns: Sequence[str]) -> float:
    started = time.perf_counter()
    with closing(follow(path, patterns)) as follower:
        follower.poll()
        step = follower.reading().step
    if step != 99999:
        raise SystemExit(f"The last step was read as {step}.")
    return time.perf_counter() - started


def measure(
    path: Path, name: str, data: bytes, hole: int = 0, patterns: Sequence[str] = ()
) -> bool:
    with path.open("wb") as file:
        file.seek(hole)
        file.write(data + LAST)
    seconds = attach(path, patterns)
    # Tracing slows the reader down, so memory has a pass of its own.
    tracemalloc.start()
    attach(path, patterns)
    peak_mib = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    print(f"{name:<36}{seconds * 1000:8.0f} ms{peak_mib:7.1f} MiB")
    return seconds < MAX_S and peak_mib < MAX_MIB


def measure_polls(path: Path) -> None:
    with path.open("wb", buffering=0) as file, closing(follow(path)) as follower:
        file.seek(HUGE_BYTES)
        file.write(steps(20_000))
        follower.poll()
        for name, new in (("nothing new", b""), ("10 new lines", steps(10))):
            started = time.perf_counter()
            for _ in range(200):
                file.write(new)
                follower.poll()
                follower.reading()
            print(f"{'Poll of 2 GB, ' + name:<36}{(time.perf_counter() - started) * 5:8.2f} ms")


def main() -> int:
    awkward = "".join(f"{(piece * 4000)[:4000]}\n" for piece in AWKWARD).encode()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.log"
        met = [
            measure(path, "Attach: 2 GB, step lines", steps(100_000), HUGE_BYTES),
            measure(path, "Attach: 2 GB, a bar", bars(100_000), HUGE_BYTES),
            measure(path, "Attach: 2 GB hole", b"", HUGE_BYTES),
            measure(path, "Attach: a 50 MB line", b"7" * 50_000_000),
            measure(path, "Attach: 5 MB of random bytes", random.Random(0).randbytes(5_000_000)),
            measure(path, "Attach: 5 MB of one-digit lines", b"1\n" * 2_500_000),
            measure(path, "Attach: long repetitive lines", awkward * 10),
            measure(path, "Attach: a slow pattern", (b"a" * 60 + b"!\n") * 9999, 0, [SLOW_PATTERN]),
        ]
        measure_polls(path)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
