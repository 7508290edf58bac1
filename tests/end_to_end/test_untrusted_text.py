"""A hostile name pings nobody, and secrets never leave the node."""

import sys

from tests.support.serve import slack_settings

SECRETS = ["hf_" + "a1" * 17, "0123456789abcdef" * 2, "hunter2secret"]
ARGUMENTS = (
    f"--hf_token={SECRETS[0]} WANDB_API_KEY={SECRETS[1]} https://me:{SECRETS[2]}@example.com/x"
)
SCRIPT = """
import os, sys, time
while not os.path.exists("go"):
    time.sleep(0.02)
print("step 1 loss 2.0 ``` <!channel> @here \\x1b[2J\\x1b]0;title\\x07", *sys.argv[1:], flush=True)
time.sleep(1)
raise RuntimeError("<!here> could not log in with " + " ".join(sys.argv[1:]))
"""


async def test_it_reaches_no_message_event_log_or_database(machine, slack):
    (machine.folder / "script").mkdir()
    (machine.folder / "script/train.py").write_text(SCRIPT)
    bot = await machine.serve(slack_settings(slack), "--record", machine.folder / "events.jsonl")
    trainer = machine.children.start(
        [sys.executable, "train.py", *ARGUMENTS.split()],
        log=machine.folder / "script/train.log",
        env={"GPUWARD_RUN_NAME": "<!channel> @here `x`", "WANDB_API_KEY": SECRETS[1]},
        cwd=machine.folder / "script",
    )
    machine.place([trainer.pid])
    await bot.run_where(lambda run: run["logs"])
    for text in ("", str(trainer.pid), "runs"):
        await slack.click(await (await slack.command("/gpus", text)).wait("@here"), "Share")
    (machine.folder / "script/go").touch()
    alert = await slack.wait_for("has failed", 30)
    await (await slack.click(alert, "Log")).wait("could not log in")
    bot.process.terminate()
    bot.process.wait()

    assert {each for message in slack.messages for each in message.mentions} == {"U1"}
    said = "".join(revision.text for message in slack.messages for revision in message.revisions)
    assert "\x1b" not in said + bot.output
    files = [bot.log, machine.folder / "events.jsonl", bot.state_dir / "gpuward.db"]
    everything = said.encode() + b"".join(file.read_bytes() for file in files)
    assert b"--hf_token=***" in everything
    assert [secret for secret in SECRETS if secret.encode() in everything] == []
