"""Cancel real writers as they save, and load what is left: python -m benchmarks.cancels

It needs `make trainers`. `--seed S --first N --count 1` repeats the plan of one trial, although the
timing of real processes differs a little each time. The exit status is 1 if any trial had a fault.
"""

import argparse
import asyncio
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import measure
from tests.support.cancel_plans import WRITERS, make_plan
from tests.support.cancel_trials import run_trials

HEADINGS = (
    "Writer",
    "Cancels",
    "Saved",
    'False "Saved"',
    "Left unloadable",
    "Stopped unsaved",
    "Never stopped",
    "Median time to stop",
)


def row(name, trials):
    stopped = [trial for trial in trials if trial.stop_s is not None]
    return (
        name,
        len(trials),
        sum(trial.saved for trial in trials),
        sum(bool(trial.false_save) for trial in trials),
        sum(bool(trial.unloadable) for trial in trials),
        sum(not trial.saved for trial in stopped),
        len(trials) - len(stopped),
        f"{statistics.median(trial.stop_s for trial in stopped):.1f} s" if stopped else "",
    )


def print_table(trials):
    by_writer = {name: [each for each in trials if each.plan.writer == name] for name in WRITERS}
    rows = [row(name, own) for name, own in (by_writer | {"all": trials}).items() if own]
    for cells in (HEADINGS, ["---"] * len(HEADINGS), *rows):
        print("|", " | ".join(map(str, cells)), "|")


def print_if_faulty(trial):
    if trial.faults:
        print(trial, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500, help="how many cancels")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the number of the first trial")
    parser.add_argument("--at-once", type=int, default=16, help="trials that run at a time")
    parser.add_argument("--timeout", type=float, default=60, help="seconds allowed to a cancel")
    options = parser.parse_args()
    if min(options.count, options.at_once) < 1:
        parser.error("--count and --at-once must be at least 1")

    plans = [make_plan(options.seed, options.first + index) for index in range(options.count)]
    folder, began = Path(tempfile.mkdtemp(prefix="cancels-")), time.monotonic()
    trials = asyncio.run(
        run_trials(
            plans,
            folder,
            at_once=options.at_once,
            timeout_s=options.timeout,
            on_end=print_if_faulty,
        )
    )
    print_table(trials)
    decoys = sum(bool(plan.decoy) for plan in plans)
    early = sum(trial.step_at_request < trial.plan.save_steps for trial in trials)
    print(f"{decoys} had decoys, and {early} were requested before the first save.")
    lost = any(trial.false_save or trial.unloadable for trial in trials)
    print(
        f'No false "Saved" and nothing unloadable: {measure.verdict(not lost)}; '
        f"seed {options.seed}, {time.monotonic() - began:.0f} s; {measure.machine()}"
    )
    if any(trial.faults for trial in trials):
        sys.exit(f"The bot's log and the files of the faulty trials are in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
