"""Describes this node's part of a run: its processes, name, job and GPUWARD_ variables."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from collectors.common.units import parse_duration
from collectors.events import OnSigterm, RunEvent, Tuning
from collectors.host.masking import mask, mask_command
from collectors.host.owners import Owner, user_name
from collectors.host.processes import Process, ProcessId, Stat, ancestors, read_link
from collectors.runs import commands
from collectors.runs.grouping import group_key
from collectors.schedulers.kubernetes.containers import Container, PodFacts
from collectors.schedulers.membership import Membership, membership

RESTART_ID = "GPUWARD_RESTART_ID"  # set by gpuward, for a run that it starts again

_MAX_COMMAND_CHARACTERS = 1000
_MAX_NAME_CHARACTERS = 80
_MAX_GROUP_CHARACTERS = 200
_MAX_ARGUMENTS = 200
_MAX_POLICY_RULES = 20
_FALSE_VALUES = ("0", "false", "f", "no", "n", "off")
_INVERTED_GATE_MESSAGE = (
    "Its speed gate is ignored: GPUWARD_KEEP_UNDER must not be above GPUWARD_CANCEL_OVER."
)


@dataclass(frozen=True)
class LocalRun:
    """This node's part of a run, as /proc shows it."""

    id: str
    root: Process  # the topmost process, such as the launcher
    main: Process  # the process whose command line and variables describe the run
    ranks: tuple[Process, ...]  # lowest rank first
    user: str
    name: str
    command: str
    started: float
    interactive: bool
    job: Membership | None
    group: str | None  # the same for all parts of a distributed run
    on_sigterm: OnSigterm = "unknown"
    ancestors: frozenset[ProcessId] = frozenset()  # the processes above it when it was first seen
    depends_on: tuple[str, ...] = ()  # the ids of the runs whose end would end this run too
    workdir: str | None = None
    container: Container | None = None  # set only in a Kubernetes pod
    pod: PodFacts | None = None

    @cached_property
    def owner(self) -> Owner:
        return Owner(self.root.uid, self.root.gid, self.root.groups)

    @cached_property
    def processes(self) -> tuple[ProcessId, ...]:
        """The root and then the ranks, each listed once."""
        return tuple(dict.fromkeys(each.id for each in (self.root, *self.ranks)))

    def event(self, node: str, now: float, blind_spots: list[str]) -> RunEvent:
        """Return the event that describes this part to the bot."""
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
            job=self.job.job if self.job else None,
            group=self.group,
            blind_spots=blind_spots,
            on_sigterm=self.on_sigterm,
            tuning=self.tuning,
            depends_on=list(self.depends_on),
            restart=self.restart,
            workdir=self.workdir,
        )

    @property
    def restart(self) -> str | None:
        """The id of the restart that started the run, if one did."""
        value = self.root.environ.get(RESTART_ID, "")
        is_own = self.root.environ.get("GPUWARD_RESTART_PID") == str(self.root.pid)
        return value if is_own and re.fullmatch("[0-9a-f]{8,64}", value) else None

    def variable(self, name: str) -> str | None:
        """Return the run's variable `GPUWARD_<name>`, or None if it is unset or blank.

        A pod's annotation of the same name outranks it.
        """
        if self.pod and name in self.pod.settings:
            return self.pod.settings[name]
        return self.main.environ.get(f"GPUWARD_{name}", "").strip() or None

    @property
    def tuning(self) -> Tuning:
        """The settings that the owner gave this run through GPUWARD_ variables."""
        return read_tuning(self.variable)

    @property
    def ignored_variable_messages(self) -> list[str]:
        """A message for each GPUWARD_ variable that is ignored because its value is invalid."""
        messages = [
            f'GPUWARD_{name} is ignored: it must be a duration, such as "90s" or "20m".'
            for name in ("STALL_AFTER", "KEEP_UNDER", "CANCEL_OVER")
            if self.variable(name) and _seconds(self.variable(name)) is None
        ]
        is_inverted = _has_inverted_gate(self.variable)
        return [*messages, _INVERTED_GATE_MESSAGE] if is_inverted else messages

    def in_pod(self, pod: PodFacts) -> "LocalRun":
        """Return the run as a part of its pod's workload, under that workload's name and owner."""
        named = replace(self, pod=pod).variable("RUN_NAME")
        return replace(
            self,
            pod=pod,
            user=pod.user,
            name=_clean_text(mask(named), _MAX_NAME_CHARACTERS) if named else pod.job,
            job=Membership("kubernetes", pod.job),
            group=None if self.interactive else pod.group,
        )


def read_tuning(variable: Callable[[str], str | None]) -> Tuning:
    """Parse a run's settings. `variable` gives the value of `GPUWARD_<name>`."""
    gate_is_valid = not _has_inverted_gate(variable)
    return Tuning(
        stall_after_s=_seconds(variable("STALL_AFTER")),
        keep_under_s=_seconds(variable("KEEP_UNDER")) if gate_is_valid else None,
        cancel_over_s=_seconds(variable("CANCEL_OVER")) if gate_is_valid else None,
        auto_cancel=rule_names(variable("AUTO_CANCEL") or "")[:_MAX_POLICY_RULES],
        quiet=is_on(variable("QUIET")),
        auto_restart=rule_names(variable("AUTO_RESTART") or "")[:_MAX_POLICY_RULES],
    )


def _has_inverted_gate(variable: Callable[[str], str | None]) -> bool:
    keep_s, cancel_s = _seconds(variable("KEEP_UNDER")), _seconds(variable("CANCEL_OVER"))
    return keep_s is not None and cancel_s is not None and keep_s > cancel_s


def _seconds(typed: str | None) -> float | None:
    with suppress(ValueError):
        return parse_duration(typed) or None
    return None


def is_on(value: str | None) -> bool:
    """Whether a variable that acts as a switch is turned on."""
    return ((value or "").strip() or "0").lower() not in _FALSE_VALUES


def rule_names(typed: str) -> list[str]:
    """Split a list of rule names that a person typed. `nan-loss` is read as `nan_loss`."""
    return re.findall(r"\w+", typed.lower().replace("-", "_"))


def run_id(node: str, root: Process) -> str:
    """Return the run's id. The root's start time keeps it unique when a pid is reused."""
    return f"{node}:{root.pid}:{root.id.start_ticks}"


def describe(
    root: Process, ranks: list[Process], node: str, now: float, *, in_jobs: bool
) -> LocalRun:
    """Build the `LocalRun` for a root and its ranks by reading this host's /proc.

    With `in_jobs`, also find the scheduler's job that the run belongs to.
    """
    lead = ranks[0] if ranks else root
    lineage = [lead, *ancestors(lead)]
    job = membership(lead, lineage[1:]) if in_jobs else None
    return assemble(
        node,
        root,
        ranks,
        lineage,
        user=user_name(root.uid),
        started=round(now - root.age_s, 2),
        job=job,
        group=group_key(lead, root, job, node),
        is_interactive=commands.is_interactive,
        workdir=read_link(lead.pid, "cwd"),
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
    workdir: str | None = None,
) -> LocalRun:
    """Build a `LocalRun` from processes that are already read, on this host or another.

    `lineage` is the lowest rank, or the root if there is no rank, followed by its ancestors.
    """
    up_to_root = takewhile(lambda process: process.pid != root.parent, lineage)
    # A spawned process's command line shows `multiprocessing`, not the user's script.
    main = next((process for process in up_to_root if not commands.is_spawned(process)), lineage[0])
    return LocalRun(
        id=run_id(node, root),
        root=root,
        main=main,
        ranks=tuple(ranks),
        user=user,
        name=_clean_text(
            mask(commands.run_name(main, in_job=job is not None)), _MAX_NAME_CHARACTERS
        ),
        command=_clean_text(mask_command(main.argv[:_MAX_ARGUMENTS]), _MAX_COMMAND_CHARACTERS),
        started=started,
        interactive=is_interactive(main),
        job=job,
        group=None if group is None else _clean_text(group, _MAX_GROUP_CHARACTERS),
        ancestors=frozenset(process.id for process in lineage) - {root.id, lineage[0].id},
        workdir=workdir and _clean_text(mask(workdir), _MAX_COMMAND_CHARACTERS),
    )


def sigterm_effect(run: LocalRun, ranks: list[Stat]) -> OnSigterm:
    """Predict what SIGTERM would do to the run, from its ranks' signal masks and its arguments.

    A rank that does not catch, ignore or block the signal certainly dies. Catching it proves
    little: Lightning catches it and saves nothing.
    """
    if not all(
        rank.catches_sigterm or rank.ignores_sigterm or rank.blocks_sigterm for rank in ranks
    ):
        return "dies"
    if any(rank.ignores_sigterm for rank in ranks):
        return "saves_nothing"
    asks_for_jit = any("enable_jit_checkpoint" in argument for argument in run.main.argv)
    value = commands.option(run.main.argv, {"enable_jit_checkpoint"}) or "true"
    turned_off = value.lower() in _FALSE_VALUES or "--no_enable_jit_checkpoint" in run.main.argv
    return "saves" if ranks and asks_for_jit and not turned_off else "unknown"


def _clean_text(text: str, max_characters: int) -> str:
    """Truncate the text and replace any bytes that are not UTF-8, which arguments may contain."""
    text = text.encode(errors="replace").decode()
    return text if len(text) <= max_characters else f"{text[: max_characters - 1]}…"
