"""What runs on a GPU node. It observes and publishes; it never judges."""

from collectors import _compat  # noqa: F401  (installs the import hook for released names)
