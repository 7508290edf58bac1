"""The bot: it learns from events, decides alerts, tells people and takes their commands."""

from collectors import _compat  # noqa: F401  (installs the import hook for released names)
