"""What each of the NVIDIA driver's Xid error codes means, what causes it, and what to do.

The actions follow NVIDIA's Xid catalogue of October 2025.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

PROGRAM_STOPPED = 43
CONTAINED_MEMORY_ERROR = 94
OFF_THE_BUS = 79
_FATAL_NVLINK_ERROR = 150


class Need(Enum):
    """What an Xid asks for."""

    NOTHING = auto()  # it is only a notice
    ATTENTION = auto()  # the GPU works on, but someone should look at it
    JOB_RESTART = auto()  # the job has to be restarted, and the GPU is fine
    REPAIR = auto()  # the GPU has to be reset, or more
    RECOVERY_ACTION = auto()  # whatever the driver's recovery action says
    UNKNOWN = auto()  # the code is not in the table


@dataclass(frozen=True)
class Xid:
    """One row of the table. The three texts are clauses of one sentence."""

    meaning: str
    cause: str
    advice: str
    need: Need


_CODE = "the program's code is the likely cause, not the hardware"
_CODE_OR_DRIVER = "the program's code or the driver is the likely cause, not the hardware"
_HARDWARE = "the hardware is the likely cause, not your code"
_FIRMWARE = "the GPU's firmware or hardware is the likely cause, not your code"
_DRIVER = "the driver or the hardware is the likely cause, not your code"
_EITHER = "either the code or the hardware can cause this"
_FOLLOWS = "this follows another event, and says nothing about the code or the hardware"
_NEITHER = "neither the code nor the hardware is at fault"

_RESET = "reset the GPU or reboot the node"
_RESTART = "restart the job, and suspect the GPU if other jobs fail on it too"
_DEBUG = "restart the job, and look for the bug with compute-sanitizer"
_ASK_DRIVER = "do what `nvidia-smi -q` gives as the GPU's recovery action, if anything"
_NONE = "no action is needed"

_ROWS: dict[tuple[int, ...], Xid] = {
    (13,): Xid("a kernel used an illegal instruction or address", _CODE, _DEBUG, Need.JOB_RESTART),
    (31,): Xid("a kernel accessed invalid GPU memory", _CODE, _DEBUG, Need.JOB_RESTART),
    (8, 11, 25, 32, 69, 80): Xid(
        "the GPU stopped on, or refused, its commands", _CODE_OR_DRIVER, _RESTART, Need.JOB_RESTART
    ),
    (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)): Xid(
        "an engine that copies memory failed", _EITHER, _RESTART, Need.JOB_RESTART
    ),
    (60, 68, 82, 83, 84, 86, 88, 89, *range(96, 106), 139): Xid(
        "a video or image engine failed", _EITHER, _RESTART, Need.JOB_RESTART
    ),
    (PROGRAM_STOPPED,): Xid(
        "the GPU stopped a program's work after a fault in it",
        _CODE,
        "the GPU needs no action, so look for the error in the job's log",
        Need.NOTHING,
    ),
    (45,): Xid("work was cleaned up after a fault or a kill", _FOLLOWS, _NONE, Need.NOTHING),
    (CONTAINED_MEMORY_ERROR,): Xid(
        "an uncorrectable memory error was contained to one job",
        _HARDWARE,
        "restart that job, and leave the others running",
        Need.JOB_RESTART,
    ),
    (48, 95, 140): Xid("its memory had an uncorrectable ECC error", _HARDWARE, _RESET, Need.REPAIR),
    (171, 172): Xid(
        "the driver located the memory error of an Xid 48",
        _HARDWARE,
        "act on that Xid",
        Need.NOTHING,
    ),
    (63,): Xid(
        "a bad memory row was marked for remapping",
        _HARDWARE,
        "no action is needed now, and the next reset remaps it",
        Need.ATTENTION,
    ),
    (64,): Xid(
        "a bad memory row could not be remapped",
        _HARDWARE,
        "reset the GPU, and contact its vendor",
        Need.REPAIR,
    ),
    (92,): Xid(
        "its memory has had many corrected errors",
        _HARDWARE,
        "no action is needed now, but tell its vendor",
        Need.ATTENTION,
    ),
    (156,): Xid("a failing part of the GPU was taken out of use", _HARDWARE, _RESET, Need.REPAIR),
    (157,): Xid(
        "a failing part of the GPU could not be taken out of use",
        _HARDWARE,
        "no action is needed now, but have the GPU checked",
        Need.ATTENTION,
    ),
    (160, 161): Xid(
        "the driver took a failing memory channel out of use, or tried to",
        _HARDWARE,
        "no action is needed now, but have the GPU checked",
        Need.ATTENTION,
    ),
    (OFF_THE_BUS,): Xid(
        "the GPU has fallen off the PCIe bus",
        _HARDWARE,
        "reboot the node, and check the GPU's seating, power and cooling if it recurs",
        Need.REPAIR,
    ),
    (54,): Xid(
        "a power cable is not connected to the GPU",
        _HARDWARE,
        "shut the node down and check the cable",
        Need.REPAIR,
    ),
    (74, 136): Xid(
        "an NVLink failed or did not come up",
        _HARDWARE,
        f"{_RESET}, and check the link if it recurs",
        Need.REPAIR,
    ),
    (155,): Xid(
        "software took an NVLink down",
        "the driver is the likely cause, not the hardware or your code",
        _RESET,
        Need.REPAIR,
    ),
    (144, 145, 146, 149): Xid(
        "an NVLink had an error", _HARDWARE, _ASK_DRIVER, Need.RECOVERY_ACTION
    ),
    (147, 148): Xid("an NVLink had a harmless error", _HARDWARE, _NONE, Need.NOTHING),
    (_FATAL_NVLINK_ERROR,): Xid(
        "an NVLink's controller failed", _HARDWARE, _RESET, Need.RECOVERY_ACTION
    ),
    (154,): Xid(
        "the recovery action that the GPU needs has changed",
        _FOLLOWS,
        _ASK_DRIVER,
        Need.RECOVERY_ACTION,
    ),
    (62, 119, 120): Xid(
        "the GPU's firmware halted, timed out or failed", _FIRMWARE, _RESET, Need.REPAIR
    ),
    (46, 109, 158): Xid("the GPU timed out", _DRIVER, _RESET, Need.REPAIR),
    (110,): Xid("the GPU had a security fault", _FIRMWARE, _RESET, Need.REPAIR),
    (143,): Xid("the GPU failed to start", _FIRMWARE, _RESET, Need.REPAIR),
    (37, 38, 44, 66, 67, 93, 121, 137, 141, 152, 153): Xid(
        "the driver noted an event that leaves the GPU usable", _EITHER, _NONE, Need.NOTHING
    ),
    (106, 107): Xid("the driver sent a test message", _NEITHER, _NONE, Need.NOTHING),
}
_TABLE = {code: row for codes, row in _ROWS.items() for code in codes}
_UNLISTED = Xid(
    "gpuward does not know this code",
    "the cause may be the code or the hardware",
    "look it up in NVIDIA's Xid catalogue, and read `dmesg` on the node",
    Need.UNKNOWN,
)

# The defaults of the settings `fatal_xids` and `ignore_xids`. They are settings because NVIDIA's
# own tools disagree about a few codes.
FATAL_XIDS = tuple(sorted(code for code, row in _TABLE.items() if row.need is Need.REPAIR))
IGNORED_XIDS = (8, 11, 13, 25, 31, 32, 43, 45, 68, 69, 80, 154)


def look_up(code: int) -> Xid:
    """Return the code's row of the table, or a row that says that the code is unknown."""
    return _TABLE.get(code, _UNLISTED)


def explain(code: int, advice: str | None = None) -> str:
    """Return a sentence on the code that starts with "Xid N". `advice` replaces the table's."""
    row = look_up(code)
    return f"Xid {code}: {row.meaning}; {row.cause}; {advice or row.advice}."


@dataclass(frozen=True)
class XidPolicy:
    """A site's choice of the codes that are fatal, and of those that it does not want to hear."""

    fatal: Collection[int] = FATAL_XIDS
    ignored: Collection[int] = IGNORED_XIDS

    def is_fatal(self, code: int, recovery_action: int | None) -> bool:
        """Whether the code makes a GPU unfit for work until it has been reset."""
        if code in self.ignored:
            return False
        return code in self.fatal or (code == _FATAL_NVLINK_ERROR and recovery_action is None)


DEFAULT_XID_POLICY = XidPolicy()
