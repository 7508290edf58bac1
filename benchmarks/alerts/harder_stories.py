"""Harder kinds of simulated run, which report less or pause at irregular intervals."""

from dataclasses import replace
from random import Random

from simulate import LENGTH, MINUTE, Phase, Story, Visitor
from stories import StoryFactory, cut, hang, silent_evaluation, slow_down, small_model, training

HARDER: dict[str, StoryFactory] = {}


def story(factory: StoryFactory) -> StoryFactory:
    HARDER[factory.__name__] = factory
    return factory


def repeating(rng: Random, *cycle: Phase, spread: float = 0.3) -> Story:
    phases = [Phase(60, "idle", chatter=True)]
    while sum(phase.seconds for phase in phases) < LENGTH:
        phases += [
            replace(p, seconds=p.seconds * rng.uniform(1 - spread, 1 + spread)) for p in cycle
        ]
    return replace(training(rng), phases=phases)


@story
def rollouts(rng: Random) -> Story:
    learn = Phase(rng.uniform(20, 120), "work", pace=1)
    return repeating(rng, Phase(rng.uniform(1, 5) * MINUTE, "idle"), learn)


@story
def rollouts_that_hang(rng: Random) -> Story:
    return hang(rng, rollouts(rng), "idle")


@story
def no_power_reading(rng: Random) -> Story:
    return replace(silent_evaluation(rng), reports_power=False)


@story
def one_rank_stuck_without_power(rng: Random) -> Story:
    return hang(rng, replace(no_power_reading(rng), gpus=4), "barrier")


@story
def small_model_spins(rng: Random) -> Story:
    return hang(rng, replace(small_model(rng), gpus=2), "spin")


@story
def only_checkpoints(rng: Random) -> Story:
    return replace(silent_evaluation(rng), log_seconds=None)


@story
def only_checkpoints_hang(rng: Random) -> Story:
    return hang(rng, replace(only_checkpoints(rng), gpus=2), "spin")


@story
def unseen_saves(rng: Random) -> Story:
    return replace(training(rng), checkpoints_seen=False)


@story
def buffered_log_hang(rng: Random) -> Story:
    return hang(rng, replace(training(rng), log_seconds=rng.uniform(8, 20) * MINUTE), "idle")


@story
def buffered_log_with_evaluations(rng: Random) -> Story:
    return replace(silent_evaluation(rng), log_seconds=rng.uniform(3, 20) * MINUTE)


@story
def minute_long_steps(rng: Random) -> Story:
    return replace(silent_evaluation(rng), step_seconds=rng.uniform(30, 300))


@story
def rare_scoring(rng: Random) -> Story:
    """Only every third epoch is followed by an evaluation and minutes of scoring on the CPU."""
    epoch = [Phase(12 * MINUTE, "work", 1, ends_epoch=True), Phase(30, "barrier", saving=True)]
    scoring = [Phase(3 * MINUTE, "work"), Phase(rng.uniform(3, 6) * MINUTE, "barrier")]
    return repeating(rng, *epoch * 3, *scoring, spread=0.1)


@story
def uneven_batches(rng: Random) -> Story:
    paces = [Phase(rng.uniform(1, 4) * MINUTE, "work", rng.uniform(0.7, 1.15)) for _ in range(250)]
    return replace(training(rng), phases=[Phase(60, "idle"), *paces])


@story
def slow_warm_up(rng: Random) -> Story:
    run = training(rng)
    return replace(run, phases=[run.phases[0], Phase(10 * MINUTE, "work", 0.4), *run.phases[1:]])


@story
def five_slow_minutes(rng: Random) -> Story:
    run = training(rng)
    before, after = cut(run, rng.uniform(60, 160) * MINUTE)
    return replace(run, phases=[*before, Phase(5 * MINUTE, "work", 0.4), *after])


@story
def slowdown_with_evaluations(rng: Random) -> Story:
    return slow_down(rng, silent_evaluation(rng), lambda _: 0.5)


@story
def slowdown_with_restarting_steps(rng: Random) -> Story:
    run = replace(training(rng), steps_restart_each_epoch=True, logs_epochs=True)
    return slow_down(rng, run, lambda _: 0.55)


@story
def hang_with_a_passing_visitor(rng: Random) -> Story:
    run = hang(rng, training(rng), "idle")
    return replace(run, visitors=[Visitor(run.fault_at + 20 * MINUTE, 30)])


@story
def hang_during_an_outage(rng: Random) -> Story:
    run = hang(rng, training(rng), "idle")
    outage = (run.fault_at - MINUTE, run.fault_at + 5 * MINUTE)
    return replace(run, outage=outage, allowed=frozenset({"node_down"}))
