"""A new rule needs one file, one registration and one test, as CONTRIBUTING.md says."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from bot.rules.registry import RULES

ROOT = Path(__file__).parents[3]


def test_the_example_rule_of_the_contributing_guide_works_with_no_other_edit(tmp_path):
    for folder in ("bot", "collectors", "tests/support"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    files = dict(re.findall(r"```python\n# (\S+\.py)\n(.*?)```", guide, re.DOTALL))
    new_import, new_field = files.pop("bot/rules/registry.py").split("\n...\n")
    registry = tmp_path / "bot/rules/registry.py"
    head, tail = registry.read_text().split("\n\nRULES:")
    registry.write_text(
        f"{head.replace('from ', f'{new_import}; from ', 1)}{new_field}\nRULES:{tail}"
    )
    assert sorted(files) == ["bot/rules/high_loss.py", "tests/bot/rules/test_high_loss.py"]
    files["tests/bot/rules/test_traits.py"] = TRAITS_TEST
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    command = [sys.executable, "-m", "pytest", "-q", "--asyncio-mode=auto", "tests/bot"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "4 passed" in result.stdout, result.stdout


TRAITS_TEST = """
from bot.bus import Bus
from bot.commands.base import Caller
from bot.commands.router import Commands
from bot.store.opening import open_store
from tests.support.timeline import Timeline

STRICT = {"rules": {"high_loss": {"above": 1}}}


def test_its_alerts_group_under_its_own_title():
    line = Timeline(STRICT)
    for number in range(12):
        line.start(node=f"gpu{number}")
    line.play(10)
    assert "12 runs have a high loss" in line.text


async def test_it_can_be_muted_by_name(tmp_path):
    line = Timeline(STRICT)
    with open_store(tmp_path) as store:
        commands = Commands(Bus(line.engine, store, lambda: line.now))
        reply = await commands.run("gpus", "mute high_loss 2h", Caller("root", admin=True))
    assert reply.card.title.startswith("Muted rule high_loss")
    line.start()
    line.play(10)
    assert (line.alerts, line.messages) == (["high_loss fired"], [])


def test_a_policy_can_name_it():
    line = Timeline(STRICT | {"cancel": {"auto": ["high_loss"]}})
    line.engine.cluster.node("gpu1", line.now).source = "collector"
    line.start()
    line.play(10)
    assert "will be cancelled in 10m" in line.text
"""


def test_no_module_outside_the_rules_names_a_rule():
    # These are also the words for a run's outcome, a GPU's load and a job's state.
    names = "|".join(RULES.keys() - {"failed", "idle", "time_limit"})
    sources = (
        path for path in ROOT.glob("bot/**/*.py") if path.parent.name not in ("rules", "demo")
    )
    assert [path for path in sources if re.search(f'"({names})"', path.read_text())] == []
