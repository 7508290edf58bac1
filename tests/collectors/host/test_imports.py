"""No import runs with a user's rights, wherever Python is installed."""

import subprocess
import sys

import pytest

from tests.support.processes import NOBODY, needs_root

# A new interpreter is needed, because this one has already imported most things.
PROGRAM = """
import asyncio, importlib, os, sys
from collectors.host.lanes import in_thread
from collectors.host.owners import Owner

closed, user = sys.argv[1], int(sys.argv[2])
sys.path.append(closed)
borrowed = []

def audit(event, args):
    # Only a thread with root's rights over files can see into the closed folder.
    if event in ("open", "os.listdir", "exec") and not os.path.exists(closed + "/secret"):
        borrowed.append((event, str(args[0])))

def work():
    exec(sys.argv[3])
    return os.path.exists(closed + "/secret")

async def main():
    before = set(sys.modules)
    sys.addaudithook(audit)
    is_root_afterwards = await in_thread(work, Owner(user, user, ()))
    assert not is_root_afterwards
    assert set(sys.modules) > before, "nothing was imported"
    assert [each for each in borrowed if "<string>" not in each[1]] == [], borrowed

asyncio.run(main())
"""
LAZY_IMPORTS = """
import package.inner, namespace.inner
importlib.import_module("by_name")
b"a".decode("cp437"), b"a".decode("shift_jis")
__import__("time").strptime("2020", "%Y")
import sqlite3
for name in ("absent", "raises"):
    try:
        importlib.import_module(name)
    except (ModuleNotFoundError, ZeroDivisionError):
        assert not os.path.exists(closed + "/secret")
    else:
        raise AssertionError(name)
"""


@needs_root
@pytest.mark.heavy
def test_every_kind_of_import_uses_the_processs_own_rights(tmp_path):
    closed = tmp_path / "closed"
    closed.mkdir(0o700)
    for name in ("secret", "by_name.py", "package/__init__.py", "package/inner.py"):
        (closed / name).parent.mkdir(exist_ok=True)
        (closed / name).touch()
    (closed / "namespace").mkdir()
    (closed / "namespace/inner.py").touch()
    (closed / "raises.py").write_text("1 / 0")
    command = [sys.executable, "-c", PROGRAM, closed, str(NOBODY), LAZY_IMPORTS]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
