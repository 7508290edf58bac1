"""A training loop that can resume, in good and bad ways. It needs only the standard library."""

import argparse
import json
import shutil
import signal
import sys
import time
import zipfile
from pathlib import Path

parser = argparse.ArgumentParser()
option = parser.add_argument
option("--output_dir", "--saves_to", type=Path, help="gpuward does not know the second name")
option("--steps", type=int, default=100_000)
option("--step_seconds", type=float, default=0.02)
option("--save_every", type=int, default=20)
option("--keep", type=int, help="delete all but this many checkpoints, oldest first")
option("--resume", nargs="?", const="newest")
option("--on_resume", default="resume", choices=["resume", "ignore", "skip", "raise", "exit"])
option("--in_place", action="store_true", help="save to last.pt, and then to best.pt")
option("--quiet", action="store_true", help="print nothing")
option("--hang_at", type=int, nargs="*", default=[], help="each step hangs only once")
option("--crash_at", type=int, help="only once")
option("--crash_always", action="store_true", help="crash there in every attempt")
option("--half_save_at", type=int, help="hang in the middle of this save, only once")
option("--gate", type=Path, help="take no step while this file exists")
options, _ = parser.parse_known_args()
out = options.output_dir
told_to_stop = []


def say(line):
    if not options.quiet:
        print(line, flush=True)


def first_time(event):
    flag = out / f".{event}"
    if flag.exists():
        return False
    flag.touch()
    return True


def save(step):
    if options.in_place:
        for name in ("last.pt", "best.pt"):
            with zipfile.ZipFile(out / name, "w") as archive:
                archive.writestr("step", str(step))
        return
    folder = out / f"checkpoint-{step}"
    folder.mkdir(exist_ok=True)
    (folder / "weights.bin").write_bytes(bytes(1024))
    if step == options.half_save_at and first_time("half_saved"):
        time.sleep(3600)
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    oldest_first = sorted(out.glob("checkpoint-*"), key=lambda path: path.stat().st_mtime)
    for old in oldest_first[: -options.keep] if options.keep else ():
        shutil.rmtree(old)


def load(path):
    if path == "newest":
        saves = out.glob("checkpoint-*")
        path = max(saves, key=lambda each: int(each.name.partition("-")[2]), default=None)
    if path is None:
        return 0
    if options.in_place:
        return int(zipfile.ZipFile(path).read("step"))
    return json.loads(Path(path, "trainer_state.json").read_text())["global_step"]


signal.signal(signal.SIGTERM, lambda *_: told_to_stop.append(True))
out.mkdir(exist_ok=True)
with (out / ".starts").open("a") as starts:
    print(json.dumps(sys.argv[1:]), file=starts)
if options.gate and options.gate.exists():
    say("waiting")
while options.gate and options.gate.exists():
    time.sleep(0.02)
done = load(options.resume) if options.resume and options.on_resume != "ignore" else 0
if done and options.on_resume == "raise":
    raise KeyError("optimizer")
if done and options.on_resume == "exit":
    time.sleep(0.5)
    sys.exit(3)
for step in range(1, done + 1) if options.on_resume == "skip" else ():
    time.sleep(options.step_seconds / 2)
    say(f"step {step}/{options.steps}")
for step in range(done + 1, options.steps + 1):
    time.sleep(options.step_seconds)
    say(f"step {step}/{options.steps} loss {1 + 1 / step:.4f}")
    if step in options.hang_at and first_time(f"hung_at_{step}"):
        time.sleep(3600)
    if step == options.crash_at and (first_time("crashed") or options.crash_always):
        raise RuntimeError("NCCL error: unhandled system error")
    if step % options.save_every == 0 or told_to_stop:
        save(step)
    if told_to_stop:
        break
say("Training complete")
