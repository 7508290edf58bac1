"""The whole path: a real Trainer, real pynvml, the installed bot, and real slack-bolt."""

import asyncio
import json
import re

import pytest

from tests.support.processes import NOBODY, needs_module, needs_root, until
from tests.support.serve import ME, slack_settings

pytestmark = [pytest.mark.heavy, needs_module("torch", "transformers")]


def alerts(slack, word):
    return [each for each in slack.messages if each.visibility == "channel" and each.matches(word)]


@needs_root
async def test_a_hang_and_a_clash_give_one_message_each(machine, slack):
    rules = {"rules.stall.after": "6s", "rules.clash.after": "1s"}
    bot = await machine.serve(slack_settings(slack) | rules)
    trainer = machine.start("hf_train.py", "--output_dir out --max_steps 200 --hang_at 17")
    machine.place([trainer.pid])
    await bot.run_where(lambda run: run["step"] == 17, 180)

    listing = await (await slack.command("/gpus")).wait("GPUs free")
    assert f"GPU 0: {ME} · 97% load · 20/80G\nGPU 1" in listing.text
    assert re.search(r"GPU 1[,\d]*: free", listing.text)
    assert re.search(rf"hf_train \(gpu1:\d+\).*\n{ME} · gpu1 GPU 0 · step 17/200", listing.text)

    stall = await slack.wait_for("stalled", 30)
    assert stall.pings == {"U1"}
    assert "gpu1" in stall.text

    intruder = machine.children.start(["sleep", "600"], user=NOBODY, group=NOBODY)
    machine.place([trainer.pid, intruder.pid])
    clash = await slack.wait_for("clash", 30)
    assert clash.pings == {"U1", "U2"}
    assert re.search(rf"First there: {ME}, .*19.5 GiB: .*hf_train.py", clash.text)
    assert re.search(r"Came later.*: nobody, .*19.5 GiB: sleep 600", clash.text)

    # Neither alert may be repeated or lost by a crash.
    bot.kill()
    await bot.start()
    await bot.run_where(lambda run: run["user"] == "nobody")
    await asyncio.sleep(2)
    intruder.kill()
    machine.place([trainer.pid])
    await until(lambda: "resolved" in clash.text)
    await slack.wait_for("", thread_ts=clash.ts)
    assert alerts(slack, "stalled") == [stall]
    assert alerts(slack, "clash") == [clash]
    assert "resolved" not in stall.text.lower()


async def test_the_owner_alone_can_cancel_and_the_trainer_resumes(machine, slack):
    slack.users["U4"] = "unmapped@example.com"
    bot = await machine.serve(slack_settings(slack))
    options = "--output_dir out --max_steps 5000 --jit --workers 2"
    trainer = machine.start("hf_train.py", options)
    machine.place([trainer.pid])
    await bot.run_where(lambda run: (run["step"] or 0) >= 3, 180)

    for stranger in ("U2", "U4"):
        refusal = await (await slack.command("/cancel", str(trainer.pid), stranger)).wait()
        assert "not allowed" in refusal.text
        assert refusal.buttons == []

    question = await (await slack.command("/cancel", "hf_train")).wait("Cancel")
    question.user = None  # as if the stranger had got hold of the button
    await (await slack.click(question, "Save and cancel", "U2")).wait("not allowed")
    assert trainer.poll() is None
    assert not list((machine.folder / "out").glob("checkpoint-*"))

    question = await (await slack.command("/cancel", "hf_train")).wait("Cancel")
    await slack.click(question, "Save and cancel")
    await until(lambda: trainer.poll() is not None, 60)
    machine.place()
    report = await slack.wait_for("Saved and cancelled", 30, visibility="channel")
    assert trainer.returncode == 0
    path = re.search(r"Checkpoint: (\S+)", report.text)[1]
    assert path.startswith(str(machine.folder / "out" / "checkpoint-"))
    step = json.loads((machine.folder / path / "trainer_state.json").read_text())["global_step"]

    options = f"--output_dir out --max_steps {step + 2} --resume {path}"
    resumed = machine.start("hf_train.py", options, log="resumed.log")
    await until(lambda: resumed.poll() is not None, 180)
    log = (machine.folder / "resumed.log").read_text()
    assert f"train() returned at step {step + 2}" in log
    assert min(int(n) for n in re.findall(r"\| ([1-9]\d*)/\d+ \[", log) if n != "1") > step
