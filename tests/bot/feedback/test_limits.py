"""The memory and the disk that cases take."""

import os

from bot.feedback import captures, folder
from bot.feedback.folder import CaseFolder
from collectors.common.units import DAY


async def test_healthy_and_ended_runs_take_no_memory(kept_line):
    line = kept_line()
    run = line.hung_run(1)
    assert line.keeper.captures.memory_bytes > 0
    run.resume()
    line.play(1)
    assert line.keeper.captures.memory_bytes == 0
    run.hang()
    line.play(1)
    line.end(run)
    line.play(1)
    await line.keeper.write_due()
    assert (line.keeper.captures.memory_bytes, line.cases.exists()) == (0, False)


async def test_when_memory_runs_short_alerts_are_still_reproduced(kept_line, replay, monkeypatch):
    monkeypatch.setattr(captures, "MIB", 40_000)
    line = kept_line(feedback={"buffer_mib": 1}, rules={"stall": {"after": 120}})
    runs = [line.start(node=f"gpu{number}") for number in range(1, 5)]
    line.play(1)
    for run in runs:
        run.hang()
    for _ in range(13):
        line.play(1 / 6)
        assert line.keeper.captures.memory_bytes <= 40_000
        await line.keeper.write_due()
    for alert in line.fired:
        await line.answer("right", alert)
    assert [case["delay_s"] for case in replay({"rules.stall.after": 120})[:-1]] == [0] * 4


async def test_an_answer_waits_while_the_folder_cannot_be_written(kept_line, replay, caplog):
    line = kept_line()
    line.cases.write_text("a file is in the folder's place")
    line.hung_run(4)
    assert not (await line.answer("wrong")).failed
    line.cases.unlink()
    await line.keeper.write_due()
    assert replay()[0]["outcome"] == "not_reproduced"
    assert caplog.text.count("Cannot write to") == 1


def test_expired_cases_go_and_then_the_oldest_unanswered_first(tmp_path, monkeypatch):
    cases = CaseFolder(tmp_path, keep_s=400 * DAY)
    ages = {"1.json": 401, "2.json": 31, "2.jsonl.gz": 31, "3.jsonl.gz": 31}
    ages |= {"4.jsonl.gz": 2, "5.jsonl.gz": 1, "6.json": 0, "notes.txt": 999}
    cases.path.mkdir()
    for name, days in ages.items():
        (path := cases.path / name).write_bytes(bytes(100))
        os.utime(path, (0, path.stat().st_mtime - days * DAY))

    def left(max_bytes):
        monkeypatch.setattr(folder, "_MAX_BYTES", max_bytes)
        cases.prune()
        return "".join(sorted({path.name[0] for path in cases.path.iterdir()}))

    assert [left(1000), left(400), left(100)] == ["2456n", "256n", "6n"]
