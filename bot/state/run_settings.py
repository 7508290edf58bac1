"""The `[runs]` section of the configuration, and how its lists match users and commands."""

import re
from functools import lru_cache
from typing import Annotated

from pydantic import AfterValidator

from collectors.common.settings import Items, Names, Section
from collectors.ssh.hosts import expand_hosts, node_name

_MODEL_SERVERS = (
    "vllm",
    "ollama",
    "sglang",
    "llama-server",
    "text-generation-launcher",
    "text-generation-server",
    "text-embeddings-router",
    "tritonserver",
    "torchserve",
    "lmdeploy",
    "trtllm-serve",
    "uvicorn",
    "gunicorn",
    "comfyui",
)

# A list of strings, from which empty strings are dropped.
Words = Annotated[Items[str], AfterValidator(lambda words: tuple(filter(None, words)))]


def _expand_nodes(entries: tuple[str, ...]) -> tuple[str, ...]:
    """Expand entries written like `ssh.hosts` into node names.

    Each host is also kept as written, because a publisher may give its node any name.
    """
    hosts: list[str] = []
    for entry in entries:
        hosts += expand_hosts([entry]) if "[" in entry else [entry]
    return tuple(dict.fromkeys([*hosts, *map(node_name, hosts)]))


class RunSettings(Section):
    """Settings that say which accounts, programs and nodes get special treatment."""

    shared_accounts: Names[str] = ()
    model_servers: Words = _MODEL_SERVERS
    only_users: Names[str] = ()
    ignore_users: Names[str] = ()
    ignore_commands: Words = ()
    ignore_nodes: Annotated[Names[str], AfterValidator(_expand_nodes)] = ()

    def is_shared(self, user: str | None) -> bool:
        """Return whether several people use the account, so that it identifies no owner."""
        return user == "root" or user in self.shared_accounts

    def includes_user(self, user: str | None) -> bool:
        """Return whether alerts are meant for this user. Anyone else is an outsider."""
        return not self.only_users or user in self.only_users

    def is_model_server(self, command: str) -> bool:
        return _runs_one_of(self.model_servers, command)

    def ignores(self, user: str | None, command: str) -> bool:
        return user in self.ignore_users or _runs_one_of(self.ignore_commands, command)


def _runs_one_of(programs: tuple[str, ...], command: str) -> bool:
    """Return whether the command starts one of the programs, directly or through Python.

    Only the program counts: `train.py --use vllm` in `envs/vllm/` does not match "vllm".
    """
    if not programs:
        return False
    words = command.lower().split()
    if words and re.fullmatch(r"(.*/)?python[\d.]*", words[0]):
        words = [word for word in words[1:] if not word.startswith("-")]
    if not words:
        return False
    *folders, program = words[0].split("/")
    if program == "main.py" and folders:
        program = folders[-1]
    started = " ".join([program, *words[1:]])
    return _pattern_of(programs).match(started) is not None


@lru_cache
def _pattern_of(programs: tuple[str, ...]) -> re.Pattern[str]:
    names = "|".join(re.escape(name.lower()) for name in programs)
    return re.compile(f"({names})($|[ .:])")
