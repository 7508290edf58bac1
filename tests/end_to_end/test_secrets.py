"""Secrets of a real process, or of a publisher, reach no message, route, recording or database."""

import json
import sys
import time

import aiohttp
import pytest

from tests.support.serve import slack_settings

pytestmark = pytest.mark.heavy

SECRET = "s3cr3t" + "Value"
FORMS = [
    *("--openai_key §", "--hf_auth §", "--db_pass §", "https://hooks.slack.com/services/T/B/§"),
    *("https://a/?sig=§", "https://a/?key=§", "https://§@github.com/a", "redis://a:b/§@db"),
]
ARGUMENTS = " ".join(FORMS).replace("§", SECRET)
READABLE = "--max_tokens 4096 --tokenizer gpt2 --metric_key eval_loss"
SCRIPT = """
import os, sys, time
while not os.path.exists("go"):
    time.sleep(0.02)
print("step 1 loss 2.0", *sys.argv[1:], flush=True)
time.sleep(1)
raise RuntimeError("refused " + " ".join(sys.argv[7:]))
"""


def assert_no_secret(bot, slack, record, run):
    bot.process.terminate()
    bot.process.wait()
    places = {
        "Slack": "".join(each.text for message in slack.messages for each in message.revisions),
        "/v1/runs": json.dumps(run),
        "record": record.read_text(),
        "database": (bot.state_dir / "gpuward.db").read_bytes().decode(errors="replace"),
    }
    assert [place for place, text in places.items() if SECRET in text] == []
    assert [place for place, text in places.items() if "--db_pass ***" not in text] == []
    assert READABLE in run["command"]


async def test_from_a_real_process(machine, slack):
    folder, record = machine.folder / "script", machine.folder / "events.jsonl"
    folder.mkdir()
    (folder / "train.py").write_text(SCRIPT)
    bot = await machine.serve(slack_settings(slack), "--record", record)
    command = [sys.executable, "train.py", *READABLE.split(), *ARGUMENTS.split()]
    trainer = machine.children.start(command, log=folder / "train.log", cwd=folder)
    machine.place([trainer.pid])
    run = await bot.run_where(lambda run: run["logs"])
    await (await slack.command("/gpus", str(trainer.pid))).wait("train.py")
    (folder / "go").touch()
    await (await slack.click(await slack.wait_for("has failed", 30), "Log")).wait("refused")
    assert_no_secret(bot, slack, record, run)


async def test_from_a_publisher(machine, slack, port):
    record = machine.folder / "events.jsonl"
    settings = slack_settings(slack) | {"server.listen": f"127.0.0.1:{port}"}
    bot = await machine.serve(settings, "--record", record)
    headers = {"Authorization": "Bearer " + (bot.state_dir / "token").read_text().strip()}

    async def publish(**fields):
        event = {"time": time.time(), "node": "box", "run": "a"} | fields
        async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
            await session.post(f"http://127.0.0.1:{port}/v1/events", json=event)

    await publish(type="run", name=f"db_pass={SECRET}", command=f"train {READABLE} {ARGUMENTS}")
    run = await bot.run_where(lambda run: run["command"])
    await publish(type="run_ended", outcome="failed", error={"kind": "nccl", "text": ARGUMENTS})
    await slack.wait_for("has failed", 30)
    assert_no_secret(bot, slack, record, run)
