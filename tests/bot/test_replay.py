import json

import pytest

from tests.support.serve import gpuward

START = 1_800_000_000


def hang_trace():
    def event(kind, at, **fields):
        return json.dumps({"type": kind, "time": START + at, "node": "n1"} | fields)

    lines = [event("run", 0, run="r", user="ana", name="train"), event("from_the_future", 0)]
    for at in range(0, 1500, 10):
        training = at <= 600
        gpu = {"index": 0, "util": 90 * training, "processes": [{"pid": 1, "run": "r"}]}
        lines += [event("gpu", at, gpus=[gpu], a_later_field=1)]
        lines += [event("progress", at, run="r", step=at)] * training
    return lines


async def replay(tmp_path, data, *options):
    (tmp_path / "trace.jsonl").write_bytes(data)
    return await gpuward("replay", tmp_path / "trace.jsonl", *options)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n\r\n"), ("utf-16", "\n")])
async def test_it_prints_each_change_on_the_traces_own_clock(tmp_path, encoding, newline):
    result = await replay(tmp_path, newline.join(hang_trace()).encode(encoding), "--json")
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"time": START + 910, "state": "firing", "rule": "stall", "run": "r", "nodes": ["n1"]}
    ]


async def test_settings_can_be_tried_and_a_line_cut_by_a_crash_is_skipped(tmp_path):
    (tmp_path / "try.toml").write_text('[rules.stall]\nafter = "20m"\n')
    data = "\n".join(hang_trace()).encode()[:-20]
    result = await replay(tmp_path, data, "--config", tmp_path / "try.toml")
    assert (result.returncode, result.stdout) == (0, "0 alerts in all.\n")
    assert "is cut short" in result.stderr


async def test_a_gap_is_a_silent_node_unless_the_bot_was_off(tmp_path):
    beat = '{"type": "heartbeat", "node": "n1", "time": %d}\n'
    off = '{"type": "recording_started", "node": "-", "time": 9000}\n'
    result = await replay(tmp_path, (beat % 0 + beat % 600 + off + beat % 9000).encode(), "--json")
    changes = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(each["time"], each["state"]) for each in changes] == [
        (120, "firing"),
        (600, "resolved"),
    ]


@pytest.mark.heavy
async def test_a_bad_line_is_named(tmp_path):
    result = await replay(tmp_path, b'\n{"type": "progress", "time": 1, "node": "n", "step": 3}')
    assert result.returncode == 2
    assert "line 2: field `run`" in result.stderr
