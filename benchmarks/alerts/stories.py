"""Kinds of run: healthy ones that tempt a false alert, and faulty ones that need a true one."""

from collections.abc import Callable
from dataclasses import replace
from random import Random

from simulate import LENGTH, MINUTE, Load, Phase, Story, Visitor

StoryFactory = Callable[[Random], Story]
STORIES: dict[str, StoryFactory] = {}


def story(factory: StoryFactory) -> StoryFactory:
    STORIES[factory.__name__] = factory
    return factory


def training(rng: Random, *pauses: Phase, startup: Phase | None = None) -> Story:
    """Start up, then repeat: train, the given pauses, save."""
    phases = [startup or Phase(rng.uniform(30, 180), "idle", chatter=True)]
    stretch, save = rng.uniform(8, 30) * MINUTE, rng.uniform(10, 120)
    while sum(phase.seconds for phase in phases) < LENGTH:
        phases.append(Phase(stretch * rng.uniform(0.97, 1.03), "work", pace=1, ends_epoch=True))
        phases += [replace(p, seconds=p.seconds * rng.uniform(0.8, 1.2)) for p in pauses]
        phases.append(Phase(save * rng.uniform(0.7, 1.5), "barrier", saving=True))
    idle_share = rng.uniform(0.08, 0.18)
    return Story(
        phases,
        gpus=rng.choice([1, 2, 4]),
        step_seconds=rng.uniform(0.2, 6),
        power_share=rng.uniform(0.55, 0.95),
        idle_share=idle_share,
        spin_share=idle_share + rng.uniform(0.02, 0.14),
        util=rng.uniform(85, 100),
        log_seconds=rng.choice([0, 0, 30, 60]),
    )


def cut(run: Story, at: float) -> tuple[list[Phase], list[Phase]]:
    """The phases before and after `at`, moved on to the next moment of training."""
    start = 0.0
    for index, phase in enumerate(run.phases):
        if phase.pace and start + phase.seconds > at:
            head = max(at - start, phase.seconds / 10)
            before = [*run.phases[:index], replace(phase, seconds=head, ends_epoch=False)]
            return before, [replace(phase, seconds=phase.seconds - head), *run.phases[index + 1 :]]
        start += phase.seconds
    raise ValueError(f"the run does not train after {at} s")


def faulty(run: Story, rule: str, before: list[Phase], after: list[Phase]) -> Story:
    return replace(run, phases=before + after, fault=rule, fault_at=sum(p.seconds for p in before))


def hang(rng: Random, run: Story, load: Load, **traits: bool) -> Story:
    before, _ = cut(run, rng.uniform(30, 160) * MINUTE)
    return faulty(run, "stall", before, [Phase(LENGTH, load, **traits)])


def slow_down(rng: Random, run: Story, pace: Callable[[float], float]) -> Story:
    """`pace` maps seconds since the fault to speed; each stretch keeps its number of steps."""
    before, rest = cut(run, rng.uniform(70, 110) * MINUTE)
    after: list[Phase] = []
    since = 0.0
    for phase in rest:
        parts = [phase]
        if phase.pace:
            parts = [replace(phase, seconds=phase.seconds / 8, ends_epoch=False)] * 7
            parts.append(replace(phase, seconds=phase.seconds / 8))
        for part in parts:
            speed = pace(since) if part.pace else 1
            after.append(replace(part, seconds=part.seconds / speed, pace=part.pace * speed))
            since += after[-1].seconds
    return faulty(run, "slow", before, after)


@story
def steady(rng: Random) -> Story:
    return training(rng)


@story
def silent_evaluation(rng: Random) -> Story:
    return training(rng, Phase(rng.uniform(4, 12) * MINUTE, "work"))


@story
def metrics_on_cpu(rng: Random) -> Story:
    evaluation = Phase(MINUTE, "work", chatter=True)
    return training(rng, evaluation, Phase(rng.uniform(1, 3) * MINUTE, "barrier"))


@story
def huge_checkpoint(rng: Random) -> Story:
    run, save = training(rng), rng.uniform(8, 25) * MINUTE
    return replace(run, phases=[replace(p, seconds=save) if p.saving else p for p in run.phases])


@story
def long_startup(rng: Random) -> Story:
    """The first rank writes a cache of the data while the others wait."""
    return training(rng, startup=Phase(rng.uniform(6, 16) * MINUTE, "barrier", writes=True))


@story
def buffered_log(rng: Random) -> Story:
    return replace(training(rng), log_seconds=rng.uniform(8, 20) * MINUTE)


@story
def no_log(rng: Random) -> Story:
    return replace(training(rng), log_seconds=None, checkpoints_seen=False)


@story
def small_model(rng: Random) -> Story:
    run = training(rng, Phase(rng.uniform(4, 8) * MINUTE, "work"))
    return replace(run, power_share=rng.uniform(0.2, 0.3), util=rng.uniform(20, 45), mem_util=10)


@story
def steps_per_epoch(rng: Random) -> Story:
    return replace(training(rng), steps_restart_each_epoch=True, logs_epochs=True)


@story
def brief_slowdown(rng: Random) -> Story:
    run = training(rng)
    before, after = cut(run, rng.uniform(60, 160) * MINUTE)
    return replace(run, phases=[*before, Phase(rng.uniform(1, 3) * MINUTE, "work", 0.4), *after])


@story
def node_unreachable(rng: Random) -> Story:
    start = rng.uniform(40, 160) * MINUTE
    outage = (start, start + rng.uniform(8, 25) * MINUTE)
    run = replace(training(rng), outage=outage)
    return replace(run, fault="node_down", fault_at=start, fault_ends=True)


@story
def passing_visitor(rng: Random) -> Story:
    visitors = [Visitor(hour * 60 * MINUTE, rng.uniform(10, 30)) for hour in (1, 2, 3)]
    return replace(training(rng), visitors=visitors)


@story
def notebook(rng: Random) -> Story:
    cell, thought = rng.uniform(2, 10) * MINUTE, rng.uniform(15, 90) * MINUTE
    phases = [Phase(cell, "work"), Phase(thought, "idle")] * 16
    run = replace(training(rng), phases=phases, gpus=1, log_seconds=None)
    return replace(run, interactive=True, allowed=frozenset({"idle"}))


@story
def model_server(rng: Random) -> Story:
    return replace(
        notebook(rng), interactive=False, command="vllm serve ./model", allowed=frozenset()
    )


@story
def finishes(rng: Random) -> Story:
    return replace(training(rng), ends_at=rng.uniform(30, 160) * MINUTE)


@story
def hang_that_clears(rng: Random) -> Story:
    run = training(rng)
    before, after = cut(run, rng.uniform(60, 140) * MINUTE)
    stuck = Phase(rng.uniform(20, 40) * MINUTE, "idle")
    return replace(faulty(run, "stall", before, [stuck, *after]), fault_ends=True)


@story
def loader_deadlock(rng: Random) -> Story:
    return hang(rng, training(rng), "idle")


@story
def collective_hang(rng: Random) -> Story:
    return hang(rng, replace(training(rng), gpus=4), "spin")


@story
def one_rank_stuck(rng: Random) -> Story:
    return hang(rng, replace(silent_evaluation(rng), gpus=4), "barrier")


@story
def hang_with_warnings(rng: Random) -> Story:
    return hang(rng, training(rng), "idle", chatter=True)


@story
def hang_while_saving(rng: Random) -> Story:
    return hang(rng, training(rng), "barrier", saving=True, stuck=True)


@story
def hang_without_log(rng: Random) -> Story:
    return hang(rng, replace(no_log(rng), gpus=2), rng.choice(["idle", "spin"]))


@story
def hang_at_startup(rng: Random) -> Story:
    run = replace(training(rng), gpus=4, allowed=frozenset({"idle"}))
    return faulty(run, "stall", run.phases[:1], [Phase(LENGTH, "spin")])


@story
def busy_loop(rng: Random) -> Story:
    return hang(rng, training(rng), "work")


@story
def sudden_slowdown(rng: Random) -> Story:
    pace = rng.uniform(0.35, 0.65)
    return slow_down(rng, training(rng), lambda _: pace)


@story
def creeping_slowdown(rng: Random) -> Story:
    return slow_down(rng, training(rng), lambda since: max(0.45, 1 - since / (150 * MINUTE)))


@story
def slow_epochs(rng: Random) -> Story:
    epoch = rng.uniform(30, 120)
    phases = [Phase(60, "idle", chatter=True), Phase(3 * epoch, "work", 1 / 3, ends_epoch=True)]
    phases += [Phase(epoch * rng.gauss(1, 0.04), "work", 1, ends_epoch=True) for _ in range(520)]
    run = replace(training(rng), phases=phases, log_seconds=None, logs_epochs=True)
    pace = rng.uniform(0.4, 0.65)
    return slow_down(rng, run, lambda _: pace)


@story
def clash(rng: Random) -> Story:
    visitor = Visitor(rng.uniform(30, 160) * MINUTE, rng.uniform(10, 40) * MINUTE)
    run = replace(training(rng), visitors=[visitor])
    return replace(run, fault="clash", fault_at=visitor.start, fault_ends=True)
