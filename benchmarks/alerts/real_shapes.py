"""Kinds of simulated run that copy the hangs and the healthy pauses seen in real runs."""

from dataclasses import replace
from random import Random

from harder_stories import repeating
from simulate import LENGTH, MINUTE, Phase, Story
from stories import StoryFactory, cut, faulty, hang, training

REAL_SHAPES: dict[str, StoryFactory] = {}


def story(factory: StoryFactory) -> StoryFactory:
    REAL_SHAPES[factory.__name__] = factory
    return factory


def on_four_gpus(rng: Random, *pauses: Phase) -> Story:
    return replace(training(rng, *pauses), gpus=4)


def with_rollouts(rng: Random, rollout: Phase) -> Story:
    """A short validation in bursts, and then long rollouts between short updates."""
    validation = [Phase(rng.uniform(50, 100), "idle", cpu_cores=0.1), Phase(30, "work", bar=True)]
    run = repeating(rng, rollout, Phase(2 * MINUTE, "work", pace=1), spread=0.1)
    return replace(run, phases=validation * 3 + run.phases[1:], step_seconds=100)


@story
def hang_near_working_power(rng: Random) -> Story:
    run = on_four_gpus(rng)
    return hang(rng, replace(run, spin_share=run.power_share * rng.uniform(0.8, 0.95)), "spin")


@story
def hang_with_busy_cpus(rng: Random) -> Story:
    run = on_four_gpus(rng)
    before, _ = cut(run, rng.uniform(30, 160) * MINUTE)
    return faulty(run, "stall", before, [Phase(LENGTH, "barrier", cpu_cores=1)])


@story
def hang_while_ranks_join(rng: Random) -> Story:
    run = replace(on_four_gpus(rng), spin_share=rng.uniform(0.25, 0.45))
    return faulty(run, "stall", run.phases[:1], [Phase(LENGTH, "barrier", cpu_cores=1)])


@story
def hang_in_the_first_step(rng: Random) -> Story:
    run = replace(on_four_gpus(rng), spin_share=rng.uniform(0.25, 0.45))
    before = [run.phases[0], Phase(rng.uniform(10, 40), "work")]
    return faulty(run, "stall", before, [Phase(LENGTH, "spin", cpu_cores=1)])


@story
def hang_with_one_busy_gpu(rng: Random) -> Story:
    return hang(rng, on_four_gpus(rng), "one_works")


@story
def hang_after_a_save(rng: Random) -> Story:
    run = on_four_gpus(rng)
    saves = [index for index, phase in enumerate(run.phases) if phase.saving]
    before = run.phases[: saves[rng.randrange(4)] + 1]
    return faulty(run, "stall", before, [Phase(LENGTH, rng.choice(["idle", "barrier"]))])


@story
def one_rank_writes(rng: Random) -> Story:
    return on_four_gpus(rng, Phase(rng.uniform(5, 12) * MINUTE, "barrier", writes=True))


@story
def one_rank_scores_with_a_bar(rng: Random) -> Story:
    return on_four_gpus(rng, Phase(rng.uniform(5, 12) * MINUTE, "barrier", bar=True))


@story
def one_rank_evaluates_silently(rng: Random) -> Story:
    return on_four_gpus(rng, Phase(rng.uniform(4, 9) * MINUTE, "one_works"))


@story
def work_in_the_cache(rng: Random) -> Story:
    run = repeating(rng, Phase(20 * MINUTE, "work", pace=1))
    return replace(run, gpus=1, util=125, mem_util=0, log_seconds=rng.uniform(5, 20) * MINUTE)


@story
def long_rollouts(rng: Random) -> Story:
    return with_rollouts(rng, Phase(rng.uniform(5, 26) * MINUTE, "idle", cpu_cores=0.1))


@story
def rollouts_in_workers(rng: Random) -> Story:
    return training(rng, Phase(rng.uniform(5, 26) * MINUTE, "idle", helper_cores=6))


@story
def printing_on_the_cpu(rng: Random) -> Story:
    return training(rng, Phase(rng.uniform(5, 26) * MINUTE, "idle", chatter=True, cpu_cores=0.2))


@story
def debugger(rng: Random) -> Story:
    run = training(rng)
    before, _ = cut(run, rng.uniform(5, 160) * MINUTE)
    return faulty(run, "needs_input", before, [Phase(LENGTH, "barrier", waiting_in="pdb")])
