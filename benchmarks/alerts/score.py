"""Score alert quality on simulated runs, beside fixed-timeout baselines.

    python score.py [--seeds N] [--runs N] [--harder | --real-shapes] [--old-collector]
                    [--keep FILE] [-- gpuward replay --json]

The command gets the path of one trace (every run on a node of its own) as its last argument.
"""

import argparse
import heapq
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from baselines import BASELINES
from harder_stories import HARDER
from real_shapes import REAL_SHAPES
from simulate import LENGTH, MINUTE, START, Event, Story, events
from stories import STORIES, StoryFactory

Alerts = list[tuple[float, str, str]]  # (time, rule, state)

MAX_FALSE_PER_100_RUNS = 0.5
MAX_MEDIAN_MINUTES = {
    "stall": 4.0,
    "slow": 10.0,
    "clash": 1.5,
    "node_down": 3.0,
    "needs_input": 16.0,
}


@dataclass
class Tally:
    """The faults caught, faults missed and false alerts in a set of runs."""

    runs: int = 0
    false: list[str] = field(default_factory=list)
    minutes: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    missed: list[str] = field(default_factory=list)

    def add(self, story: Story, alerts: Alerts) -> None:
        """One alert of the right rule after the fault is true; repeats and wrong ends are false."""
        self.runs += 1
        awaited = story.fault
        for time, rule, state in sorted(alerts):
            delay = time - START - story.fault_at
            if state == "resolved":
                if rule == story.fault and delay >= 0 and not story.fault_ends:
                    self.false.append(f"{rule}:resolved")
            elif rule == awaited and delay >= 0:
                self.minutes[rule].append(delay / MINUTE)
                awaited = None
            elif rule not in story.allowed:
                self.false.append(rule)
        if awaited:
            self.missed.append(awaited)
        elif story.fault_ends and (story.fault, "resolved") not in {a[1:] for a in alerts}:
            self.false.append(f"{story.fault}:unresolved")

    def caught(self, rule: str) -> str:
        found = self.minutes[rule]
        median = f" in {statistics.median(found):.1f} min" if found else ""
        return f"{rule} {len(found)}/{len(found) + self.missed.count(rule)}{median}"

    def meets_target(self) -> bool:
        quick = all(
            statistics.median(found) <= MAX_MEDIAN_MINUTES[rule]
            for rule, found in self.minutes.items()
            if found
        )
        quiet = 100 * len(self.false) / self.runs <= MAX_FALSE_PER_100_RUNS
        return quick and quiet and not self.missed


def replay(command: list[str], traces: Iterable[list[Event]], path: Path) -> dict[str, Alerts]:
    with path.open("w") as file:
        for event in heapq.merge(*traces, key=lambda event: event["time"]):
            print(json.dumps(event), file=file)
    result = subprocess.run([*command, str(path)], stdout=subprocess.PIPE, text=True, check=True)
    alerts: dict[str, Alerts] = defaultdict(list)
    for change in map(json.loads, result.stdout.splitlines()):
        for node in change["nodes"]:
            alerts[node].append((change["time"], change["rule"], change["state"]))
    return alerts


def play(
    stories: dict[str, StoryFactory], seed: int, args: argparse.Namespace
) -> Iterator[tuple[str, Story, list[Event], Alerts]]:
    cases: list[tuple[str, str, Story, list[Event]]] = []
    for kind, make_story in stories.items():
        for number in range(args.runs):
            rng = random.Random(f"{seed}/{kind}/{number}")
            story, node = make_story(rng), f"n{len(cases):03}"
            story = replace(story, old_collector=args.old_collector)
            cases.append((kind, node, story, list(events(story, node, rng))))
    with tempfile.TemporaryDirectory() as folder:
        path = args.keep or Path(folder, "trace.jsonl")
        alerts = replay(args.command, (trace for *_, trace in cases), path)
    return ((kind, story, trace, alerts[node]) for kind, node, story, trace in cases)


def main() -> int:
    parser = argparse.ArgumentParser(description="Score alert quality on simulated runs.")
    parser.add_argument("--seeds", type=int, default=1, help="pool seeds 1 to N")
    parser.add_argument("--runs", type=int, default=5, help="runs of each kind for each seed")
    sets = parser.add_mutually_exclusive_group()
    sets.add_argument("--harder", action="store_true", help="use the second set of stories")
    sets.add_argument("--real-shapes", action="store_true", help="use those seen in real runs")
    parser.add_argument("--old-collector", action="store_true", help="send no memory utilisation")
    parser.add_argument("--keep", type=Path, help="write the last trace here and keep it")
    parser.add_argument("command", nargs="*", default=["gpuward", "replay", "--json"])
    args = parser.parse_args()
    stories = HARDER if args.harder else REAL_SHAPES if args.real_shapes else STORIES
    cases = (case for seed in range(1, args.seeds + 1) for case in play(stories, seed, args))

    total = Tally()
    kinds: dict[str, Tally] = defaultdict(Tally)
    baselines: dict[str, Tally] = defaultdict(Tally)
    for kind, story, trace, alerts in cases:
        total.add(story, alerts)
        kinds[kind].add(story, alerts)
        if story.interactive or "train" not in story.command:
            continue  # nobody would point a baseline at a notebook or a server
        for name, baseline in BASELINES.items():
            found = [(time, "stall", "firing") for time in baseline(trace)]
            baselines[name].add(replace(story, fault_ends=False), found)

    for kind, tally in kinds.items():
        caught = ", ".join(map(tally.caught, {*tally.minutes, *tally.missed})) or "healthy"
        print(f"{kind:30} {caught:28} false: {' '.join(tally.false) or '-'}")
    print(f"\n{total.runs} runs of {LENGTH / 3600:.0f} h; times are medians")
    for name, tally in baselines.items():
        print(f"{name:30} {tally.caught('stall'):28} {len(tally.false)} false")
    caught = ", ".join(map(total.caught, MAX_MEDIAN_MINUTES))
    print(f"{'gpuward':30} {caught}; {len(total.false)} false")
    return 0 if total.meets_target() else 1


if __name__ == "__main__":
    sys.exit(main())
