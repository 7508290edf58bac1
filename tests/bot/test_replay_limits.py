"""`gpuward replay` holds a trace to the limits that the bot sets on events."""

import json
import tracemalloc

import pytest

from bot.cli.reports import replay

EVENT = {"type": "run", "time": 1e9, "node": "gpu1", "run": "a", "user": "ana"}


def trace(folder, *events):
    (path := folder / "trace.jsonl").write_text("".join(f"{json.dumps(e)}\n" for e in events))
    return path


def test_a_file_without_line_breaks_is_refused_without_being_read_whole(tmp_path, capsys):
    path = trace(tmp_path, EVENT)
    with path.open("ab") as file:
        file.truncate(300 * 2**20)
    tracemalloc.start()
    try:
        with pytest.raises(SystemExit, match="2"):
            replay(path, None, as_json=True)
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()
    assert "line 2: the line is over 16 MiB" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extra", "problem"),
    [
        ({"command": "x" * 2**20}, "the event is over 1 MiB"),
        ({"pids": [1] * 5000}, "field `pids`: over 4,096 items"),
    ],
)
def test_an_event_that_the_bot_would_refuse_is_refused(tmp_path, extra, problem, capsys):
    with pytest.raises(SystemExit, match="2"):
        replay(trace(tmp_path, EVENT, EVENT | extra), None, as_json=True)
    assert f"line 2: {problem}" in capsys.readouterr().err


def test_a_long_line_that_was_cut_short_is_still_skipped(tmp_path, capsys):
    path = trace(tmp_path, EVENT, EVENT | {"command": "x" * 9000})
    path.write_text(path.read_text()[:-100])
    replay(path, None, as_json=True)
    assert "line 2 is cut short" in capsys.readouterr().err
