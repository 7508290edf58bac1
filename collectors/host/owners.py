"""Looks up user names, and lets a thread access files with a user's rights."""

import ctypes
import os
import platform
import pwd
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache

# libc's setgroups changes every thread. The raw system call changes only the calling thread.
_SETGROUPS_SYSCALL = {"x86_64": 116, "aarch64": 159, "riscv64": 159, "ppc64le": 81, "s390x": 206}
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Owner:
    """The user and groups whose rights are used to read a run's files."""

    uid: int
    gid: int
    groups: tuple[int, ...]

    @cached_property
    def can_impersonate(self) -> bool:
        """Whether this process can take on the owner's rights."""
        return os.geteuid() in (0, self.uid)


class RightsLostError(BaseException):
    """A thread could not return to a user's rights, so its work must not continue.

    It is not an `Exception`, so that no handler for an unreadable file can suppress it.
    """


class _ThreadRights(threading.local):
    """The file rights that the current thread has."""

    owner: Owner | None = None  # None while the thread has the process's own rights
    original: Owner | None = None  # the process's own rights, saved before the first change
    consistent = True  # false after a change that failed half way


_thread = _ThreadRights()


def user_name(uid: int) -> str:
    """Return the user's name, or the uid as text if the name is unknown.

    This asks the name service, so that LDAP users have names too. It may block.
    """
    try:
        return _cached_name(uid)
    except KeyError:
        return str(uid)


@lru_cache(maxsize=4096)
def _cached_name(uid: int) -> str:
    """Look up a name. A failure raises and is not cached, as the name service may be down."""
    return pwd.getpwuid(uid).pw_name


def owner_named(name: str) -> Owner | None:
    """Return the user with this name and their groups, or None if unknown. It may block."""
    try:
        account = pwd.getpwnam(name)
        return Owner(account.pw_uid, account.pw_gid, tuple(os.getgrouplist(name, account.pw_gid)))
    except (KeyError, OSError, ValueError):
        return None


def become(owner: Owner | None) -> None:
    """Give this thread the owner's rights over files. None restores the process's own rights.

    Raises PermissionError if this process may not do so.
    """
    if owner and owner.uid == os.geteuid():
        owner = None
    if owner == _thread.owner and _thread.consistent:
        return
    if _thread.original is None:
        _thread.original = Owner(os.geteuid(), os.getegid(), tuple(os.getgroups()))
    _thread.consistent = False  # a change that fails half way leaves a mix of two users' rights
    _set_rights(owner or _thread.original)
    _thread.owner, _thread.consistent = owner, True


def is_impersonating() -> bool:
    """Whether this thread has another user's rights over files."""
    return _thread.owner is not None


@contextmanager
def own_rights() -> Iterator[None]:
    """Give this thread the process's own rights for a block, which must open no user's file."""
    owner = _thread.owner
    try:
        become(None)
        yield
    finally:
        try:
            become(owner)
        except PermissionError as error:
            raise RightsLostError(error) from error


def _set_rights(owner: Owner) -> None:
    call = _SETGROUPS_SYSCALL.get(platform.machine())
    groups = (ctypes.c_uint * len(owner.groups))(*owner.groups)
    groups_differ = set(owner.groups) != set(os.getgroups())
    if groups_differ and (call is None or _libc.syscall(call, len(owner.groups), groups) != 0):
        raise PermissionError(f"cannot take on the groups of user {owner.uid}")
    for change, wanted in ((_libc.setfsgid, owner.gid), (_libc.setfsuid, owner.uid)):
        # setfsuid and setfsgid never report failure. They return the previous id, so a second
        # call shows whether the first one worked.
        change(ctypes.c_uint(wanted))
        if ctypes.c_uint(change(ctypes.c_uint(wanted))).value != wanted:
            raise PermissionError(f"cannot take on the rights of user {owner.uid}")
