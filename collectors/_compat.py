"""Keeps the released names in `_renames.py` working, each with a `DeprecationWarning`.

An old name and its replacement are the same object, so pickles, `isinstance` and patches work.
"""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from collectors._renames import MEMBERS, MODULES, NAMES


def _warn(old: str, new: str, stacklevel: int) -> None:
    warnings.warn(f"gpuward renamed {old} to {new}.", DeprecationWarning, stacklevel + 1)


class _ModuleWithOldNames(ModuleType):
    """Forwards reads and writes of old names. Deleting one undoes the latest write to it.

    `mock.patch` and pytest's `monkeypatch` do not find an old name in the module's `__dict__`, so
    they end a patch by deleting the name, and expect the original value to show again.
    """

    _overwritten: dict[tuple[str, str], list[object]] = {}  # by module and old name

    def _locate(self, name: str) -> tuple[ModuleType, str]:
        """The module that holds `name` today, and what it is called there."""
        if (new := NAMES[self.__name__].get(name)) is None:
            return self, name
        _warn(f"{self.__name__}.{name}", new, stacklevel=3)
        module, _, new = new.rpartition(":")
        return import_module(module or self.__name__), new

    def __getattr__(self, name: str) -> Any:
        old_names = NAMES[self.__name__]
        if name == "__all__":  # `from MODULE import *` asks for this
            return [each for each in [*vars(self), *old_names] if not each.startswith("_")]
        if name not in old_names:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(*self._locate(name))

    def __setattr__(self, name: str, value: object) -> None:
        module, new = self._locate(name)
        if name in NAMES[self.__name__]:
            self._overwritten.setdefault((self.__name__, name), []).append(getattr(module, new))
        ModuleType.__setattr__(module, new, value)

    def __delattr__(self, name: str) -> None:
        module, new = self._locate(name)
        if earlier := self._overwritten.get((self.__name__, name)):
            ModuleType.__setattr__(module, new, earlier.pop())
        else:
            ModuleType.__delattr__(module, new)


class _OldMember:
    """A descriptor that forwards an old method or attribute name to the new one."""

    def __init__(self, cls: type, old: str, new: str) -> None:
        self._cls, self._old, self._new = cls, old, new

    def _new_name(self) -> str:
        _warn(f"{self._cls.__name__}.{self._old}", self._new, stacklevel=3)
        return self._new

    def __get__(self, instance: object, owner: type) -> Any:
        name = self._new_name()
        if instance is None:
            return getattr(owner, name, self)
        if any(self._old in vars(each) for each in owner.__mro__ if each is not self._cls):
            # An override of the old name has called `super()`. The new name would call it again.
            return vars(self._cls)[name].__get__(instance, owner)
        return getattr(instance, name)

    def __set__(self, instance: object, value: object) -> None:
        setattr(instance, self._new_name(), value)

    def __delete__(self, instance: object) -> None:
        delattr(instance, self._new_name())


def _add_old_members(cls: Any, renames: dict[str, str]) -> None:
    def init_subclass(subclass: type, /, **options: object) -> None:
        """gpuward calls the new name, so an override of the old name must also override that."""
        super(cls, subclass).__init_subclass__(**options)
        for old, new in renames.items():
            if old in vars(subclass) and new not in vars(subclass):
                setattr(subclass, new, vars(subclass)[old])

    cls.__init_subclass__ = classmethod(init_subclass)
    for old, new in renames.items():
        setattr(cls, old, _OldMember(cls, old, new))


class _OldNamesLoader(SourceFileLoader):
    """Loads a module as usual, then adds its old names."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for class_name, renames in MEMBERS.get(self.name, {}).items():
            _add_old_members(getattr(module, class_name), renames)
        if self.name in NAMES:
            module.__class__ = _ModuleWithOldNames


class _MovedModuleLoader(SourceFileLoader):
    """Makes an old module name refer to the module that replaced it."""

    def exec_module(self, module: ModuleType) -> None:
        _warn(self.name, MODULES[self.name], stacklevel=2)
        sys.modules[self.name] = import_module(MODULES[self.name])


class _Finder:
    """The import hook. It leaves alone every module that `_renames.py` does not mention."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _MovedModuleLoader(name, path=""))
        if name not in NAMES and name not in MEMBERS:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _OldNamesLoader(name, spec.loader.path)
        return spec


sys.meta_path.insert(0, _Finder())
