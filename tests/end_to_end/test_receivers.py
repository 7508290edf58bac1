"""`gpuward serve` with no Slack, beside a real Alertmanager and promtool."""

import json
import subprocess
import time
from pathlib import Path

import aiohttp
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook

from tests.support.lab import free_address
from tests.support.processes import until
from tests.support.receivers import SECRET, Alertmanager, clash_events, endpoint, needs_program
from tests.support.serve import Served

__all__ = ["endpoint"]
pytestmark = pytest.mark.heavy

RULES = Path(__file__).parents[2] / "deploy/prometheus-rules.yaml"


class Site(Served):
    """A bot that takes events over HTTP, and has these receivers."""

    def __init__(self, children, folder, receivers, settings=None):
        self.address = free_address()
        own = {"server.listen": self.address, "server.token": "t" * 32, "rules.clash.after": 0}
        super().__init__(children, folder, own | {"collector.enabled": False} | (settings or {}))
        with self.config.open("a") as file:
            for entry in receivers:
                file.write("[[receivers]]\n")
                file.writelines(f"{key} = {json.dumps(value)}\n" for key, value in entry.items())

    async def publish(self, events):
        url, headers = f"http://{self.address}/v1/events", {"Authorization": f"Bearer {'t' * 32}"}
        lines = "\n".join(map(json.dumps, events))
        async with aiohttp.request("POST", url, data=lines, headers=headers) as response:
            assert response.ok, await response.text()


def promtool(*arguments, stdin=None):
    done = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_program("prometheus-alertmanager")
async def test_a_clash_fires_and_resolves_in_alertmanager_despite_outages_and_kills(
    children, tmp_path, endpoint
):
    notified, hook = await endpoint(), await endpoint(down=True)
    manager = Alertmanager(children, tmp_path, notified.url)
    receivers = [
        {"name": "am", "type": "alertmanager", "url": f"http://{manager.address}"},
        {"name": "hook", "type": "webhook", "url": hook.url, "secret": SECRET},
    ]
    bot = await Site(children, tmp_path, receivers).start()
    await bot.publish(clash_events(time.time(), name='{{ x }} "é"\x1b[31m'))
    await bot.prints("GPU clash")
    bot.kill()

    await manager.start()
    await bot.start()
    (alert,) = await until(manager.alerts)
    labels = {"rule": "clash", "node": "gpu1", "severity": "warning", "run": "r1", "user": "ana"}
    assert alert["labels"] == labels | {"alertname": "GpuwardClash"}
    assert '{{ x }} "é"' in alert["annotations"]["description"]
    await until(lambda: notified.taken)

    await hook.start()
    await bot.publish(clash_events(time.time(), shared=False))
    await until(lambda: notified.taken[-1]["status"] == "resolved")
    assert await manager.alerts() == []
    await until(lambda: len(hook.calls) == 2, 60)
    verified = [Webhook(SECRET).verify(call.body, call.headers)["type"] for call in hook.calls]
    assert verified == ["alert.fired", "alert.resolved"]
    stored = b"".join(path.read_bytes() for path in bot.state_dir.glob("*.db"))
    assert not any(each in bot.output + stored.decode("latin-1") for each in ("s3cret", SECRET[6:]))


@needs_program("promtool")
async def test_per_gpu_metrics_pass_promtool_and_name_nobody(children, tmp_path, endpoint):
    receivers = [{"name": "hook", "type": "webhook", "url": (await endpoint()).url}]
    bot = await Site(children, tmp_path, receivers, {"server.gpu_metrics": True}).start()
    events = clash_events(time.time())
    readings = {"uuid": "GPU-0", "name": 'H100 "x"', "mem_used_mib": 2, "power_w": 300.5}
    events[-1]["gpus"][0] |= readings | {"mem_total_mib": 4, "temperature_c": 60, "mem_util": 7}
    events[-1]["gpus"] += [{"index": 1}, {"index": 2, "lost": True, "util": 0}]
    await bot.publish(events)
    await bot.prints("GPU fault")
    async with aiohttp.request("GET", f"http://{bot.address}/metrics") as response:
        text = await response.text()
    promtool("check", "metrics", stdin=text)
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    found = {
        (each.name.removeprefix("gpuward_gpu_"), each.labels["gpu"]): each.value
        for each in samples
        if "gpu" in each.labels and each.name != "gpuward_gpu_info"
    }
    assert found == {
        ("utilization_ratio", "0"): 0.9,
        ("memory_utilization_ratio", "0"): 0.07,
        ("memory_used_bytes", "0"): 2 * 2**20,
        ("memory_total_bytes", "0"): 4 * 2**20,
        ("power_watts", "0"): 300.5,
        ("temperature_celsius", "0"): 60,
        **{("faulty", gpu): gpu == "2" for gpu in "012"},
    }
    assert not {"ana", "bo", "r1", "train"} & {v for s in samples for v in s.labels.values()}
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    names = {sample.name for sample in samples}
    assert all(any(name in rule["expr"] for name in names) for rule in group["rules"][1:])


@needs_program("promtool")
def test_the_example_rules_fire_on_trouble_and_not_before(tmp_path):
    promtool("check", "rules", "--lint-fatal", RULES)
    series = {  # ten minutes of health, and then trouble
        'up{job="gpuward"}': "1x10 0x80",
        'gpuward_check_ok{check="delivery"}': "1x10 0x80",
        'gpuward_receiver_up{receiver="pager"}': "1x10 0x80",
        "gpuward_failing_sources": "0x10 1x80",
        'process_start_time_seconds{job="gpuward"}': "1x10 2+1x80",
    }
    query = 'count(count by (alertname) (ALERTS{alertstate="firing"})) or vector(0)'
    checks = [
        {"expr": query, "eval_time": at, "exp_samples": [{"labels": "{}", "value": count}]}
        for at, count in (("10m", 0), ("80m", 5))
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yaml")
