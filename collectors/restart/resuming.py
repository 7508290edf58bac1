"""Knows what makes a run resume from a checkpoint: its owner's word, or its framework's flag."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from collectors.requests import RefusedError
from collectors.restart.records import Command, Launch
from collectors.runs import commands

CHECKPOINT = "{checkpoint}"
# Set for a restarted run: how many of its last arguments gpuward has added.
ADDED_ARGUMENTS = "GPUWARD_RESTART_ARGUMENTS"

_UNKNOWN = (
    "gpuward does not know how to make it resume, and a fresh start could delete its checkpoints. "
    "Start it with `GPUWARD_RESUME_ARGS` set to the words that make it resume, such as "
    "`GPUWARD_RESUME_ARGS='--resume {checkpoint}'`, or with `GPUWARD_RESUMES=1` if the same "
    "command resumes by itself"
)
_UNKNOWN_IN_JOB = (
    "a job is run again exactly as it was submitted, so `GPUWARD_RESUME_ARGS` cannot be added, "
    "and a fresh start could delete its checkpoints. Make its script resume by itself, and put "
    "`export GPUWARD_RESUMES=1` in it. In a pod, set that variable or annotation"
)
# With any of these, fairseq does not simply continue from `checkpoint_last.pt`.
_FAIRSEQ_OVERRIDES = ("--reset-", "--restore-file", "--finetune-from-model")


@dataclass(frozen=True)
class Resuming:
    """How a run is made to resume."""

    words: Sequence[str]  # to append; empty if the same command resumes
    reason: str  # a sentence: why this is known

    @property
    def names_the_checkpoint(self) -> bool:
        return any(CHECKPOINT in word for word in self.words)

    @property
    def options(self) -> set[str]:
        """The long options and `key=` settings among the words."""
        keyed = (word for word in self.words if word.startswith("--") or "=" in word)
        return {word.partition("=")[0] for word in keyed}


def how_it_resumes(launch: Launch, layout: str | None) -> Resuming:
    """Return what makes the run resume, or refuse. `layout` is that of its checkpoints."""
    command = launch.command
    if launch.resume_args and command:
        return Resuming(_split(launch.resume_args), "GPUWARD_RESUME_ARGS says how it resumes.")
    if launch.resumes:
        return Resuming((), "GPUWARD_RESUMES says that the same command resumes.")
    known = _by_framework(launch.trainer_argv, layout)
    if known and (not known.words or (command and _passes_on(command, launch.trainer_argv))):
        return known
    raise RefusedError(_UNKNOWN if command else _UNKNOWN_IN_JOB)


def resume_words(resuming: Resuming, checkpoint: str) -> list[str]:
    return [word.replace(CHECKPOINT, checkpoint) for word in resuming.words]


def without_resume_words(command: Command, resuming: Resuming) -> list[str]:
    """Return the arguments without those of an earlier resume, by gpuward or by hand."""
    added = command.environ.get(ADDED_ARGUMENTS, "")
    argv = command.argv
    if added.isdecimal() and len(added) < 5 and int(added) < len(argv):
        argv = argv[: len(argv) - int(added)]
    words = resuming.words
    named = {
        word.partition("=")[0]
        for word, following in zip(words, [*words[1:], ""], strict=False)
        if CHECKPOINT in word or CHECKPOINT in following.partition("=")[0]
    }
    return without_options(argv, named & resuming.options)


def without_options(argv: Sequence[str], options: set[str]) -> list[str]:
    """Return the arguments without these options and their values."""
    kept: list[str] = []
    awaits_value = False
    for word in argv:
        is_value = awaits_value and not word.startswith("-")
        awaits_value = word in options and word.startswith("-")
        if not is_value and word.partition("=")[0] not in options:
            kept.append(word)
    return kept


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise RefusedError(
            f"its `GPUWARD_RESUME_ARGS` is not valid: {str(error).lower()}"
        ) from None


def _passes_on(command: Command, trainer_argv: Sequence[str]) -> bool:
    """Whether words that are appended to the command reach the training program."""
    own = list(commands.own_arguments(trainer_argv))
    return bool(own) and command.argv[-len(own) :] == own


def _by_framework(argv: Sequence[str], layout: str | None) -> Resuming | None:
    """Recognise a framework's own command. A script that merely uses a framework does not count."""
    program, arguments = commands.program(argv), commands.own_arguments(argv)
    first = arguments[0] if arguments else ""
    if first == "fit" and layout == "lightning":
        return _with_words("Lightning's CLI", "--ckpt_path", CHECKPOINT)
    if program == "axolotl.cli.train" or (program, first) == ("axolotl", "train"):
        return _with_words("axolotl", "--resume-from-checkpoint", CHECKPOINT)
    is_llama_factory = program in ("llamafactory-cli", "lmf") and first == "train"
    if is_llama_factory and "".join(arguments[1:2]).endswith((".yaml", ".yml")):
        return _with_words("LLaMA-Factory", f"resume_from_checkpoint={CHECKPOINT}")
    if program in ("yolo", "ultralytics") and "train" in arguments:
        return _with_words("ultralytics", "resume=True", f"model={CHECKPOINT}")
    if program == "torchtitan.train" and "--checkpoint.enable" in arguments:
        return _by_itself("torchtitan")
    if program == "fairseq-train" and not any(a.startswith(_FAIRSEQ_OVERRIDES) for a in arguments):
        return _by_itself("fairseq")
    if "exp_manager.resume_if_exists=true" in (each.lstrip("+").lower() for each in arguments):
        return _by_itself("NeMo")
    saves_to = commands.option(argv, {"save"})
    loads_its_saves = saves_to and saves_to == commands.option(argv, {"load"})
    if layout == "megatron" and loads_its_saves and "--finetune" not in arguments:
        return _by_itself("Megatron-LM")
    return None


def _with_words(framework: str, *words: str) -> Resuming:
    return Resuming(words, f"{framework} resumes with `{' '.join(words)}`.")


def _by_itself(framework: str) -> Resuming:
    return Resuming((), f"With these options, {framework} resumes by itself.")
