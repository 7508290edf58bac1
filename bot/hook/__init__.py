"""The module that `gpuward hook` prints, for training loops without a trainer framework."""

from importlib.resources import files


def source() -> str:
    """Return the text of `gpuward_hook.py`."""
    return files(__name__).joinpath("gpuward_hook.py").read_text(encoding="utf-8")
