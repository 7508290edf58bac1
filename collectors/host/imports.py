"""Makes every import use this process's own rights, even in a thread that has a user's rights.

Python and its libraries import some modules on first use, such as a codec or `_strptime`. A user
may be unable to read Python's folder, as with pyenv in root's home. The import would then fail, and
Python would remember that failure for every thread.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from collectors.host.owners import is_impersonating, own_rights


class _OwnRightsFinder:
    """An entry of `sys.meta_path` that takes over the imports of threads with a user's rights."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not is_impersonating():
            return None
        with own_rights():
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec = next(filter(None, specs), None)
        if spec is None:
            # After None, Python would ask the other finders again, with the user's rights.
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if spec.loader is not None:  # a namespace package has no loader, and no code to read
            spec.loader = _OwnRightsLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _OwnRightsLoader:
    """A module's loader, wrapped to read and run the module with this process's own rights."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        with own_rights():
            module: ModuleType | None = self._loader.create_module(spec)
        return module

    def exec_module(self, module: ModuleType) -> None:
        with own_rights():
            self._loader.exec_module(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


_FINDER = _OwnRightsFinder()


def import_with_own_rights() -> None:
    """Install the import hook, unless it is installed. Call this before taking a user's rights."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
