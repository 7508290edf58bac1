"""Users, and acting with their rights."""

import ctypes
import os
import platform
import pwd
import threading
from dataclasses import dataclass
from functools import cached_property, lru_cache

# libc's setgroups changes every thread. The raw system call changes only the caller.
_SETGROUPS_CALL = {"x86_64": 116, "aarch64": 159, "riscv64": 159, "ppc64le": 81, "s390x": 206}
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Owner:
    uid: int
    gid: int
    groups: tuple[int, ...]

    @cached_property
    def within_reach(self) -> bool:
        """Whether this process can take on the owner's rights."""
        return os.geteuid() in (0, self.uid)


class _Thread(threading.local):
    owner: Owner | None = None
    own_rights: Owner | None = None
    settled = True


_thread = _Thread()


def user_name(uid: int) -> str:
    """Asks the name service, so that LDAP users have names too. It may block."""
    try:
        return _known_name(uid)
    except KeyError:
        return str(uid)


@lru_cache(maxsize=4096)
def _known_name(uid: int) -> str:
    """A failure is not remembered: the name service may only be down."""
    return pwd.getpwuid(uid).pw_name


def become(owner: Owner | None) -> None:
    """Give this thread the owner's rights over files, or with None the process's own again."""
    if owner and owner.uid == os.geteuid():
        owner = None
    if owner == _thread.owner and _thread.settled:
        return
    if _thread.own_rights is None:
        _thread.own_rights = Owner(os.geteuid(), os.getegid(), tuple(os.getgroups()))
    _thread.settled = False  # a change that fails half way leaves nobody's rights
    _take_on(owner or _thread.own_rights)
    _thread.owner, _thread.settled = owner, True


def _take_on(owner: Owner) -> None:
    call = _SETGROUPS_CALL.get(platform.machine())
    groups = (ctypes.c_uint * len(owner.groups))(*owner.groups)
    differ = set(owner.groups) != set(os.getgroups())
    if differ and (call is None or _libc.syscall(call, len(owner.groups), groups) != 0):
        raise PermissionError(f"cannot take on the groups of user {owner.uid}")
    for change, wanted in ((_libc.setfsgid, owner.gid), (_libc.setfsuid, owner.uid)):
        # These never report failure; a second call returns what the first one left.
        change(ctypes.c_uint(wanted))
        if ctypes.c_uint(change(ctypes.c_uint(wanted))).value != wanted:
            raise PermissionError(f"cannot take on the rights of user {owner.uid}")
