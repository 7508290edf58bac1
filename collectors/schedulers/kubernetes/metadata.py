"""Reads a workload's owner and its GPUWARD_ settings from labels and annotations."""

import re
from collections.abc import Mapping, Sequence

from collectors.config import KubernetesSettings

# The owner of a workload that names none. It has spaces, so no account or label can equal it.
NO_OWNER = "an unknown user"

_OWNER = re.compile(r"\w[\w.@+:|\\-]{0,99}")
# `GPUWARD_STALL_AFTER`, `gpuward/stall-after` and `gpuward.io/stall-after` are one setting.
_SETTING = re.compile(r"gpuward(?:(?:\.[a-z]+)?/(?:gpuward_)?|[_.-])([\w.-]+)", re.IGNORECASE)
_MAX_VALUE_CHARACTERS = 1000


def owners_named(
    annotations: Mapping[str, str], labels: Mapping[str, str], keys: Sequence[str]
) -> dict[str, str]:
    """Return the owner that each key names. A value that is no plain name or email is left out."""
    values = ((key, (annotations.get(key) or labels.get(key) or "").strip()) for key in keys)
    return {key: value for key, value in values if _OWNER.fullmatch(value)}


def owner_of(
    namespace: str, named: Sequence[Mapping[str, str]], settings: KubernetesSettings
) -> str:
    """Choose the owner. `named` holds `owners_named` of the workload, and then of those below."""
    owners = (each[key] for key in settings.owner_keys for each in named if key in each)
    return next(owners, None) or settings.namespace_owners.get(namespace) or NO_OWNER


def settings_in(annotations: Mapping[str, str]) -> dict[str, str]:
    """Return the settings, named as their variables are without `GPUWARD_`."""
    found = ((_SETTING.fullmatch(key), value.strip()) for key, value in annotations.items())
    return {
        re.sub(r"[.-]", "_", key[1]).upper(): value[:_MAX_VALUE_CHARACTERS]
        for key, value in found
        if key and value
    }
