"""Identifies the machine's current boot. A reboot resets every GPU."""

from pathlib import Path

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def boot_id() -> str | None:
    """Return the kernel's random id of this boot, or None if it cannot be read."""
    try:
        return _BOOT_ID.read_text().strip() or None
    except OSError:
        return None
