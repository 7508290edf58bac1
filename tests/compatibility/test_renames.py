"""What a program that uses a released name can still do with it."""

import pickle
import subprocess
import sys
from importlib import import_module
from unittest import mock

import pytest

from bot.alerts.notifier import Notifier
from bot.config import Config
from bot.engine import Engine
from bot.ingest import admission
from bot.text.cards import Card
from collectors._renames import MEMBERS, MODULES, NAMES

pytestmark = pytest.mark.filterwarnings("ignore:gpuward renamed:DeprecationWarning")


def test_an_old_module_is_the_new_one():
    assert [o for o, new in MODULES.items() if import_module(o) is not import_module(new)] == []


def test_an_old_name_is_the_new_object():
    for name, renames in NAMES.items():
        module = import_module(name)
        for old, new in renames.items():
            home, _, new = new.rpartition(":")
            assert old not in vars(module), f"{name}.{old} hides its own row"
            assert getattr(module, old) is getattr(import_module(home or name), new)


def test_an_old_method_is_the_new_one():
    for name, classes in MEMBERS.items():
        for class_name, renames in classes.items():
            cls = getattr(import_module(name), class_name)
            for old, new in renames.items():
                is_instance_attribute = new in cls.__init__.__code__.co_names
                assert is_instance_attribute or getattr(cls, old) == getattr(cls, new)


def test_a_script_is_told_the_new_names_and_its_own_line(tmp_path):
    script = tmp_path / "old.py"
    script.write_text("from bot.alerts.herald import Herald\nprint(Herald.tell.__qualname__)\n")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert result.stdout == "Notifier.notify\n"
    assert [line for line in result.stderr.splitlines() if "Warning" in line] == [
        f"{script}:{number}: DeprecationWarning: gpuward renamed {what}."
        for number, what in [
            (1, "bot.alerts.herald to bot.alerts.notifier"),
            (1, "bot.alerts.notifier.Herald to Notifier"),
            (2, "Notifier.tell to notify"),
        ]
    ]


def test_a_patch_of_an_old_constant_reaches_the_code_and_is_undone(monkeypatch):
    before = admission.MAX_RUNS
    with mock.patch("bot.state.admission.MOST_RUNS", 2):
        with monkeypatch.context() as inner:
            inner.setattr(admission, "MOST_RUNS", 3)
            assert admission.MAX_RUNS == 3
        assert admission.MAX_RUNS == 2
    assert before == admission.MAX_RUNS


def test_a_pickle_with_an_old_module_name_loads():
    old = pickle.dumps(Card("hi"), protocol=0).replace(b"bot.text.cards", b"bot.cards")
    assert pickle.loads(old) == Card("hi")


def test_a_star_import_includes_old_names():
    names = {}
    exec("from bot.alerts.herald import *", names)
    assert names["Herald"] is names["Notifier"] is Notifier


def test_a_name_that_never_existed_is_an_ordinary_error():
    with pytest.raises(AttributeError, match="has no attribute 'MOST_CATS'"):
        admission.MOST_CATS  # noqa: B018


def test_an_old_attribute_reads_and_writes_the_new_one():
    engine = Engine(Config(), 0)
    assert engine.herald is engine.notifier
    with mock.patch.object(engine, "overlook") as patched:
        engine.discount_downtime(5)
    patched.assert_called_once_with(5)
    assert "discount_downtime" not in vars(engine)


def test_an_override_of_an_old_method_is_still_called_and_can_call_super():
    class Doubling(Engine):
        def overlook(self, seconds):
            super().overlook(2 * seconds)

    engine = Doubling(Config(), 0)
    node = engine.cluster.node("gpu1", 0)
    engine.discount_downtime(5)
    assert node.heard_at == 10
