"""The `[runs]` section: what a site knows about its own accounts and programs."""

import re
from typing import Annotated

from pydantic import AfterValidator

from collectors.settings import Items, Section
from collectors.ssh.hosts import expand_hosts, node_name

_MODEL_SERVERS = (
    *("vllm", "ollama", "sglang", "llama-server", "text-generation-launcher"),
    *("text-generation-server", "text-embeddings-router", "tritonserver", "torchserve"),
    *("lmdeploy", "trtllm-serve", "uvicorn", "gunicorn", "comfyui"),
)

Words = Annotated[Items[str], AfterValidator(lambda words: tuple(filter(None, words)))]


def _nodes(entries: tuple[str, ...]) -> tuple[str, ...]:
    """Written as `ssh.hosts` are. A publisher may give its node any name, so that is kept too."""
    hosts = [host for each in entries for host in (expand_hosts([each]) if "[" in each else [each])]
    return tuple(dict.fromkeys([*hosts, *map(node_name, hosts)]))


class Site(Section):
    shared_accounts: Words = ()
    model_servers: Words = _MODEL_SERVERS
    only_users: Words = ()
    ignore_users: Words = ()
    ignore_commands: Words = ()
    ignore_nodes: Annotated[Words, AfterValidator(_nodes)] = ()

    def is_shared(self, user: str | None) -> bool:
        return user == "root" or user in self.shared_accounts

    def serves(self, user: str | None) -> bool:
        return not self.only_users or user in self.only_users

    def is_model_server(self, command: str) -> bool:
        return _runs_one_of(self.model_servers, command)

    def ignores(self, user: str | None, command: str) -> bool:
        return user in self.ignore_users or _runs_one_of(self.ignore_commands, command)


def _runs_one_of(programs: tuple[str, ...], command: str) -> bool:
    """Only the program counts: `train.py --use vllm` in `envs/vllm/` is a training."""
    words = command.lower().split()
    if words and re.fullmatch(r"(.*/)?python[\d.]*", words[0]):
        words = [word for word in words[1:] if not word.startswith("-")]
    if not words:
        return False
    *folders, program = words[0].split("/")
    if program == "main.py" and folders:
        program = folders[-1]
    started = " ".join([program, *words[1:]])
    return any(re.match(rf"{re.escape(each.lower())}($|[ .:])", started) for each in programs)
