"""Receives exit statuses from the kernel's process connector, for kernels whose pidfds give none.

The connector reports every process of the host. A socket filter drops all but the exits that were
asked for, so nothing wakes this process until one of those happens.
"""

import ctypes
import errno
import socket
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress

_NETLINK_CONNECTOR = 11
_SO_ATTACH_FILTER = 26
_PROCESS_EVENTS = 1  # CN_IDX_PROC, which is also the multicast group
_LISTEN, _IGNORE = 1, 2
_ACKNOWLEDGEMENT, _EXIT = 0, 0x80000000
# Offsets in a datagram. An acknowledgement has its error number where an exit has its pid.
_KIND_AT, _PID_AT, _TGID_AT = 36, 52, 56
_EVENT = struct.Struct("=36xI12xIIi")  # kind, pid, tgid and wait status
# Classic BPF's instructions
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_X, _COPY_TO_X, _RETURN = 0x20, 0x15, 0x1D, 0x07, 0x06
_KEEP, _DROP = (_RETURN, 0, 0, 0xFFFF), (_RETURN, 0, 0, 0)
_MAX_FILTERED_PIDS = 400  # a longer filter may exceed net.core.optmem_max

_Instruction = tuple[int, int, int, int]  # operation, jump if true, jump if false, constant


class ProcessConnector:
    """A subscription to the exits of chosen processes. Raises `OSError` if the kernel refuses.

    Some kernels allow it only with CAP_NET_ADMIN, and none in a container's own network or pid
    namespace.
    """

    def __init__(self) -> None:
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        self._socket = socket.socket(socket.AF_NETLINK, kind, _NETLINK_CONNECTOR)
        try:
            self._attach(
                [(_LOAD, 0, 0, _KIND_AT), _if(_ACKNOWLEDGEMENT, else_skip=1), _KEEP, _DROP]
            )
            self._socket.bind((0, _PROCESS_EVENTS))
            self._send(_LISTEN)
            # The kernel answers during the send. In another pid namespace it stays silent.
            if not any(error == 0 for _, error, _, _ in self._events()):
                raise OSError(errno.EPERM, "the process connector did not accept the subscription")
            self.choose(())
        except OSError:
            self._socket.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def choose(self, pids: Collection[int]) -> None:
        """From now on, receive the exits of these processes. If they are too many, of all."""
        program = [(_LOAD, 0, 0, _KIND_AT), _if(_EXIT, then_skip=1), _DROP]
        # Each thread reports its own exit. Only the first one's status is the process's.
        program += [(_LOAD, 0, 0, _PID_AT), (_COPY_TO_X, 0, 0, 0), (_LOAD, 0, 0, _TGID_AT)]
        program += [(_JUMP_IF_X, 1, 0, 0), _DROP]
        if len(pids) > _MAX_FILTERED_PIDS:
            self._attach([*program, _KEEP])
            return
        for pid in pids:
            program += [_if(pid, else_skip=1), _KEEP]
        self._attach([*program, _DROP])

    def exits(self) -> Iterator[tuple[int, int]]:
        """Yield the pid and wait status of each exit since the last call, in order."""
        return ((pid, status) for kind, pid, _, status in self._events() if kind == _EXIT)

    def close(self) -> None:
        # Before Linux 6.6, the kernel goes on building events unless it is told to stop.
        with suppress(OSError):
            self._send(_IGNORE)
        self._socket.close()

    def _events(self) -> Iterator[tuple[int, int, int, int]]:
        while True:
            try:
                data, (sender, _) = self._socket.recvfrom(256)
            except OSError as error:
                if error.errno == errno.ENOBUFS:  # some were lost, and the rest can still be read
                    continue
                return
            if sender == 0 and len(data) >= _EVENT.size:
                yield _EVENT.unpack_from(data)

    def _send(self, operation: int) -> None:
        body = struct.pack("=IIIIHHI", _PROCESS_EVENTS, 1, 0, 0, 4, 0, operation)
        self._socket.send(struct.pack("=IHHII", 16 + len(body), 3, 0, 0, 0) + body)

    def _attach(self, program: list[_Instruction]) -> None:
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *x) for x in program))
        header = struct.pack("HP", len(program), ctypes.addressof(code))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, header)


def _if(value: int, *, then_skip: int = 0, else_skip: int = 0) -> _Instruction:
    """Compare the loaded word with `value`. BPF loads words in network byte order."""
    return _JUMP_IF_EQUAL, then_skip, else_skip, socket.htonl(value)
