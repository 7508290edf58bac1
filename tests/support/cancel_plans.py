"""The seeded plan of a crash-consistency trial: who saves, how slowly, and when it is cancelled."""

import random
from dataclasses import dataclass

STEP_S = 0.2
WRITERS = (
    "torch",
    "torch-in-place",
    "torch-two-files",
    "torch-two-files-in-place",
    "safetensors",
    "dcp",
    "dcp-in-place",
    "dcp-async",
    "trainer",
    "trainer-keep-one",
    "trainer-just-in-time",
    "lightning",
    "accelerate",
    "orbax",
    "keras",
    "keras-in-place",
)
DECOYS = ("attn_step7050.pt", "attn_step{step}.pt", "backup.pt")


@dataclass(frozen=True)
class Plan:
    """One trial. The cancel is requested `delay_s` after the training reaches `request_step`."""

    seed: int
    number: int
    writer: str
    save_steps: int  # between one save and the next
    save_s: float  # roughly how long a save takes
    decoy: str | None  # a file that is no checkpoint, written halfway between saves
    names_output_dir: bool  # on its command line
    request_step: int
    delay_s: float

    @property
    def saves_on_sigterm(self):
        return self.writer == "trainer-just-in-time"


def make_plan(seed, number):
    """The plan of a seed's trial. The writers take turns."""
    chance = random.Random(f"{seed} {number}")
    save_steps = chance.randint(10, 16)
    # A few saves are so slow that their pauses could be taken for their end.
    save_s = chance.uniform(1, 2.5) if chance.random() < 0.95 else chance.uniform(6, 12)
    if saves_begun := chance.choice((0, 1, 1, 2, 2)):
        request_step, window_s = saves_begun * save_steps, save_steps * STEP_S + save_s
    else:
        request_step, window_s = 1, save_steps * STEP_S / 2
    return Plan(
        seed,
        number,
        WRITERS[number % len(WRITERS)],
        save_steps,
        round(save_s, 2),
        decoy=chance.choice(DECOYS) if chance.random() < 0.3 else None,
        names_output_dir=chance.random() < 0.5,
        request_step=request_step,
        delay_s=round(chance.uniform(0, window_s), 2),
    )
