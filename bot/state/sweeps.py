"""Tells apart the runs of a sweep, by giving each a `variant` such as "lr=3e-4 seed=2".

A sweep is all the live and recently ended runs that have one owner and one name. It shows the same
options for all of them, and adds one only when a new run differs in it. Names therefore change only
a few times, and every other new run costs the same however large the sweep is.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from bot.state.run import Run
from bot.state.run_options import Key, Options, describe, options_of

# A name shows all that differs up to these limits, and beyond them only what makes it unique.
_USUAL_KEYS = 3
_USUAL_CHARACTERS = 40
_MAX_KEYS = 6
_MAX_PLACE_KEYS = 2
_MAX_CHARACTERS = 72

_Family = tuple[str | None, str]  # an owner and a name
_Values = tuple[str | None, ...]


@dataclass(eq=False, slots=True)
class _Member:
    """A run's options. To save memory, it holds only how they differ from the sweep's first."""

    run: Run
    first: Options
    changes: dict[Key, str | None]  # None for an option that it lacks

    def get(self, key: Key) -> str | None:
        return self.changes[key] if key in self.changes else self.first.get(key)

    def only(self, keys: Iterable[Key]) -> Options:
        return {key: value for key in keys if (value := self.get(key)) is not None}

    def in_order(self, keys: Iterable[Key]) -> list[Key]:
        """Sort keys as the first run's command has them, and then by name."""
        if len(keys := list(keys)) < 2:
            return keys
        order = {key: position for position, key in enumerate(self.first)}
        return sorted(keys, key=lambda key: (order.get(key, len(order)), key))

    def differences(self, other: "_Member", *, places: bool) -> list[Key]:
        """The keys in which two runs differ. A place that one of them lacks may just be unknown."""
        return self.in_order(
            key
            for key in self.changes.keys() | other.changes.keys()
            if key.is_place == places
            and self.get(key) != other.get(key)
            and not (places and None in (self.get(key), other.get(key)))
        )


@dataclass(slots=True)
class _Groups:
    """Runs grouped by their values for `keys`. A key is added when two in one group differ."""

    places: bool  # whether its keys are places, or the other options
    keys: list[Key] = field(default_factory=list)
    groups: dict[_Values, dict[_Member, None]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[_Member]:
        return (member for group in self.groups.values() for member in group)

    def values_of(self, member: _Member) -> _Values:
        return tuple(map(member.get, self.keys))

    def missing_key(self, member: _Member) -> Key | None:
        """The key that would tell a new run from the latest run of its group, if there is one."""
        group = self.groups.get(self.values_of(member))
        differences = member.differences(next(reversed(group)), places=self.places) if group else []
        return differences[0] if differences else None

    def add(self, member: _Member) -> bool:
        """Add a run, and return whether that has added a key."""
        has_room = len(self.keys) < (_MAX_PLACE_KEYS if self.places else _MAX_KEYS)
        key = self.missing_key(member) if has_room else None
        members = [member]
        if key:
            members, self.groups = [*self, member], {}
            self.keys.append(key)
        for each in members:
            self.groups.setdefault(self.values_of(each), {})[each] = None
        return key is not None

    def remove(self, member: _Member) -> None:
        values = self.values_of(member)
        del self.groups[values][member]
        if not self.groups[values]:
            del self.groups[values]


class _Sweep:
    """The runs of one sweep, and the options by which they are named."""

    def __init__(self, runs: list[Run]) -> None:
        self.members: dict[int, _Member] = {}  # by the identity of the run, whose id can change
        self._first = options_of(runs[0])
        self._by_option = _Groups(places=False)
        self._by_place: dict[_Values, _Groups] = {}  # for each group of `_by_option`
        self._extra_keys: list[Key] = []  # they differ too, but names are unique without them
        self._shown: list[Key] = []
        self._departures = 0
        for run in runs:
            self.add(run)

    def is_outdated(self) -> bool:
        """Whether its names are long, and most of the runs that made them so have gone."""
        return len(self._by_option.keys) > _USUAL_KEYS and self._departures > len(self.members)

    def add(self, run: Run) -> None:
        """Name a run, and rename the others if it differs from them in a new way."""
        options = options_of(run)
        changes = {k: options.get(k) for k, _ in self._first.items() ^ options.items()}
        member = _Member(run, self._first, changes)
        previous = next(reversed(self.members.values()), member)
        self.members[id(run)] = member
        to_name: Iterable[_Member] = [member]
        if self._by_option.add(member):
            self._by_place = {}
            for each in self.members.values():
                self._neighbours(each).add(each)
            to_name = self.members.values()
        elif self._neighbours(member).add(member):
            to_name = self._neighbours(member)
        if (shown := self._keys_to_show(member, previous)) != self._shown:
            self._shown, to_name = shown, self.members.values()
        for each in to_name:
            keys = [*self._shown, *sorted(self._neighbours(each).keys)]
            # If nothing differs any more, a run keeps the name that people know it by.
            if keys:
                each.run.variant = _cut(describe(each.only(keys)))

    def remove(self, run: Run) -> None:
        """Remove a run. The others keep their names."""
        member = self.members.pop(id(run))
        self._by_option.remove(member)
        self._neighbours(member).remove(member)
        if not self._neighbours(member).groups:
            del self._by_place[self._by_option.values_of(member)]
        self._departures += 1

    def _neighbours(self, member: _Member) -> _Groups:
        """The runs that only a place can tell from this one."""
        return self._by_place.setdefault(self._by_option.values_of(member), _Groups(places=True))

    def _keys_to_show(self, member: _Member, previous: _Member) -> list[Key]:
        needed = self._by_option.keys
        extra = [key for key in self._extra_keys if key not in needed]
        del extra[max(_USUAL_KEYS - len(needed), 0) :]
        for key in member.differences(previous, places=False):
            keys = [*needed, *extra]
            if len(keys) >= _USUAL_KEYS:
                break
            is_new = all(key.option != each.option for each in keys)
            if is_new and len(describe(member.only([*keys, key]))) <= _USUAL_CHARACTERS:
                extra.append(key)
        self._extra_keys = extra
        return member.in_order([*needed, *extra])


class _Source(NamedTuple):
    """What a run's variant is worked out from."""

    user: str | None
    name: str
    command: str
    # Only the first folder and log to be found count, so that later ones rename nothing.
    known_places: tuple[bool, ...]

    @property
    def family(self) -> _Family:
        return self.user, self.name


class Sweeps:
    """Every sweep, by its owner and name."""

    def __init__(self) -> None:
        # Most runs are alone. Such a run stands for its sweep, and its options are not even read.
        self._sweeps: dict[_Family, _Sweep | Run] = {}
        self._sources: dict[int, _Source] = {}  # by the identity of the run

    def restore(self, runs: Iterable[Run]) -> None:
        """Add stored runs. They keep their variants, which runs that have gone may have shaped."""
        stored = [(run, run.variant) for run in sorted(runs, key=lambda run: run.started)]
        for run, _ in stored:
            self.note(run)
        for run, variant in stored:
            run.variant = variant or run.variant

    def note(self, run: Run) -> None:
        """Name a run that has been described. A repeated description changes nothing."""
        places = (run.workdir, run.parts[0].output_dirs, run.parts[0].logs)
        source = _Source(run.user, run.name, run.command, tuple(map(bool, places)))
        before = self._sources.get(id(run))
        if before == source:
            return
        if before and (before.family, before.command) != (source.family, source.command):
            run.variant = ""
        self.forget(run)
        # A notebook's arguments only name its connection file.
        if run.command and not run.interactive:
            self._sources[id(run)] = source
            self._add(source.family, run)

    def forget(self, run: Run) -> None:
        if (source := self._sources.pop(id(run), None)) is None:
            return
        sweep = self._sweeps[source.family]
        if isinstance(sweep, _Sweep) and len(sweep.members) > 1:
            sweep.remove(run)
        else:
            del self._sweeps[source.family]

    def _add(self, family: _Family, run: Run) -> None:
        sweep = self._sweeps.setdefault(family, run)
        if sweep is run:
            return
        if isinstance(sweep, Run):
            sweep = _Sweep([sweep])
        elif sweep.is_outdated():
            sweep = _Sweep([member.run for member in sweep.members.values()])
        self._sweeps[family] = sweep
        sweep.add(run)


def is_called(run: Run, typed: str) -> bool:
    """Whether `typed` is the run's name with some of its variant, as it may have been shown before.

    With the run's label after it, any variant fits. `typed` must be in lower case.
    """
    name = f"{run.name.casefold()} "
    if typed.startswith(name) and typed.endswith(f" ({run.label.casefold()})"):
        return True
    if not run.variant or not (typed.startswith(name) or "=" in typed):
        return False
    return set(typed.removeprefix(name).split()) <= set(run.variant.casefold().split())


def _cut(variant: str) -> str:
    """Drop whole options from the front until the variant is short enough."""
    while len(variant) > _MAX_CHARACTERS and " " in variant:
        variant = variant.partition(" ")[2]
    return variant[-_MAX_CHARACTERS:]
