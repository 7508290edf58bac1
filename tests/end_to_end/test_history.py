"""A real run's record and its share of the report, through `gpuward serve`."""

import json
import signal

import pytest

from tests.support.processes import until
from tests.support.serve import ME

pytestmark = pytest.mark.heavy


async def test_a_run_that_hangs_and_is_killed_is_recorded_once_across_kill_9(machine):
    bot = await machine.serve({"rules.stall.after": 3, "report.prices": {"NVIDIA": 3600}})
    secret = "hf_" + "a" * 30
    options = f"--output_dir out --steps 200 --save_every 40 --hang_at 75 --hf_token={secret}"
    trainer = machine.start("toy_train.py", options)
    machine.place([trainer.pid])
    await bot.prints("has stalled", 90)
    trainer.send_signal(signal.SIGKILL)
    trainer.wait()
    machine.place()
    await bot.prints("Resolved")
    bot.kill()
    await bot.start()

    (run,) = await until(lambda: bot.get("/v1/history"))
    assert (run["user"], run["step"], run["checkpoint"]["step"]) == (ME, 75, 40)
    assert (run["was_hung"], run["alerts"]) == (True, {"stall": 1})
    assert run["gpu_hours"]["hung"] * 3600 >= 3 and run["gpu_hours"]["lost"] > 0
    report = json.loads((await bot.cli("report", "--json")).stdout)
    (incident,) = report["incidents"]
    assert incident["cost"]["hung"] == pytest.approx(run["gpu_hours"]["hung"] * 3600, abs=0.1)
    shown = await bot.cli("report")
    assert "COSTLIEST INCIDENTS" in shown.stdout, shown.stderr
    assert (bot.state_dir / "report.png").read_bytes().startswith(b"\x89PNG")
    assert len((await bot.cli("history", "me", "--csv")).stdout.splitlines()) == 2
    assert secret.encode() not in (bot.state_dir / "archive.db").read_bytes()
    assert "Traceback" not in bot.output
