"""This node's part of a run."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from collectors.events import OnSigterm, RunEvent, Tuning
from collectors.host.masking import mask, mask_command
from collectors.host.owners import Owner, user_name
from collectors.host.processes import Process, ProcessId, Stat, ancestors
from collectors.runs import commands
from collectors.runs.grouping import group_key
from collectors.schedulers.membership import Membership, membership
from collectors.units import parse_duration

_MOST_COMMAND_CHARACTERS = 1000
_MOST_NAME_CHARACTERS = 80
_MOST_GROUP_CHARACTERS = 200
_NO = ("0", "false", "f", "no", "n", "off")
_UPSIDE_DOWN = (
    "Its speed gate is ignored: GPUWARD_KEEP_UNDER must not be above GPUWARD_CANCEL_OVER."
)


@dataclass(frozen=True)
class LocalRun:
    id: str
    root: Process
    main: Process  # the one whose command line and variables describe the run
    ranks: tuple[Process, ...]  # lowest first
    user: str
    name: str
    command: str
    started: float
    interactive: bool
    job: Membership | None
    group: str | None
    on_sigterm: OnSigterm = "unknown"

    @cached_property
    def owner(self) -> Owner:
        return Owner(self.root.uid, self.root.gid, self.root.groups)

    @cached_property
    def processes(self) -> tuple[ProcessId, ...]:
        return tuple(dict.fromkeys(each.id for each in (self.root, *self.ranks)))

    def event(self, node: str, now: float, blind_spots: list[str]) -> RunEvent:
        return RunEvent(
            time=now,
            node=node,
            run=self.id,
            user=self.user,
            name=self.name,
            command=self.command,
            started=self.started,
            interactive=self.interactive,
            pids=[process.pid for process in self.processes],
            job=self.job and self.job.job,
            group=self.group,
            blind_spots=blind_spots,
            on_sigterm=self.on_sigterm,
            tuning=self.tuning,
        )

    def variable(self, name: str) -> str | None:
        """One of the owner's GPUWARD_ variables."""
        return self.main.environ.get(f"GPUWARD_{name}", "").strip() or None

    @property
    def tuning(self) -> Tuning:
        gate = not self._has_gate_upside_down
        return Tuning(
            stall_after_s=self._seconds("STALL_AFTER"),
            keep_under_s=self._seconds("KEEP_UNDER") if gate else None,
            cancel_over_s=self._seconds("CANCEL_OVER") if gate else None,
            auto_cancel=rule_names(self.variable("AUTO_CANCEL") or "")[:20],
            quiet=(self.variable("QUIET") or "0").lower() not in _NO,
        )

    @property
    def unread_variables(self) -> list[str]:
        """A sentence for each variable that is set and makes no sense."""
        unread = [
            f'GPUWARD_{name} is ignored: it must be a duration, such as "90s" or "20m".'
            for name in ("STALL_AFTER", "KEEP_UNDER", "CANCEL_OVER")
            if self.variable(name) and self._seconds(name) is None
        ]
        return [*unread, _UPSIDE_DOWN] if self._has_gate_upside_down else unread

    @property
    def _has_gate_upside_down(self) -> bool:
        keep_s, cancel_s = self._seconds("KEEP_UNDER"), self._seconds("CANCEL_OVER")
        return keep_s is not None and cancel_s is not None and keep_s > cancel_s

    def _seconds(self, name: str) -> float | None:
        with suppress(ValueError):
            return parse_duration(self.variable(name)) or None
        return None


def rule_names(typed: str) -> list[str]:
    """From a list as people type one. `nan-loss` is `nan_loss`."""
    return re.findall(r"\w+", typed.lower().replace("-", "_"))


def run_id(node: str, root: Process) -> str:
    return f"{node}:{root.pid}:{root.id.start_ticks}"


def describe(
    root: Process, ranks: list[Process], node: str, now: float, *, in_jobs: bool
) -> LocalRun:
    lead = ranks[0] if ranks else root
    lineage = [lead, *ancestors(lead)]
    job = membership(lead, lineage[1:]) if in_jobs else None
    return assemble(
        *(node, root, ranks, lineage),
        user=user_name(root.uid),
        started=round(now - root.age_s, 2),
        job=job,
        group=group_key(lead, root, job, node),
        is_interactive=commands.is_interactive,
    )


def assemble(
    node: str,
    root: Process,
    ranks: list[Process],
    lineage: list[Process],
    *,
    user: str,
    started: float,
    job: Membership | None,
    group: str | None,
    is_interactive: Callable[[Process], bool],
) -> LocalRun:
    """`lineage` is the lowest rank, or else the root, and then its ancestors."""
    within = takewhile(lambda each: each.pid != root.parent, lineage)
    main = next((each for each in within if not commands.is_spawned(each)), lineage[0])
    return LocalRun(
        id=run_id(node, root),
        root=root,
        main=main,
        ranks=tuple(ranks),
        user=user,
        name=_clean(mask(commands.run_name(main, in_job=job is not None)), _MOST_NAME_CHARACTERS),
        command=_clean(mask_command(main.argv[:200]), _MOST_COMMAND_CHARACTERS),
        started=started,
        interactive=is_interactive(main),
        job=job,
        group=group and _clean(group, _MOST_GROUP_CHARACTERS),
    )


def sigterm_effect(run: LocalRun, ranks: list[Stat]) -> OnSigterm:
    """Not catching the signal is proof. Catching it proves little: Lightning saves nothing."""
    if not all(
        each.catches_sigterm or each.ignores_sigterm or each.blocks_sigterm for each in ranks
    ):
        return "dies"
    if any(rank.ignores_sigterm for rank in ranks):
        return "saves_nothing"
    asks_for_jit = any("enable_jit_checkpoint" in argument for argument in run.main.argv)
    value = commands.option(run.main.argv, {"enable_jit_checkpoint"}) or "true"
    turned_off = value.lower() in _NO or "--no_enable_jit_checkpoint" in run.main.argv
    return "saves" if ranks and asks_for_jit and not turned_off else "unknown"


def _clean(text: str, most: int) -> str:
    """Arguments are bytes, and need not be UTF-8."""
    text = text.encode(errors="replace").decode()
    return text if len(text) <= most else f"{text[: most - 1]}…"
