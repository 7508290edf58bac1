"""Runs that print to a real tmux pane or screen window."""

import os
import pty
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest

from collectors.host.processes import read_stat
from collectors.run_files.terminals import panes, screen, tmux
from tests.support.processes import NOBODY, install_script, needs_root, until
from tests.support.terminals import Collector, Puppet, Screen, Tmux, needs_program

pytestmark = needs_program("tmux", "screen")
CRASH = "raise ValueError('bad batch')"


@pytest.fixture(autouse=True)
def _every_poll_captures(monkeypatch):
    monkeypatch.setattr(panes, "_GAP_S_PER_SERVER", 0)
    monkeypatch.setattr(panes, "_GAP_S_PER_PANE", 0)


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # a socket's path must be short
        yield Path(name)


@pytest.fixture(params=[Tmux, pytest.param(Screen, marks=pytest.mark.heavy)])
def terminal(request, children, folder):
    return request.param(children, folder)


@pytest.fixture
async def collector():
    yield (collector := Collector())
    collector.runs.close()


async def start(terminal, folder, collector, line="{}", name="a"):
    run = Puppet(folder, name)
    terminal.open()
    terminal.type(line.format(run.command))
    await collector.follow(await run.started())
    return run


async def test_steps_and_a_crash_are_read_but_not_what_is_typed_next(terminal, folder, collector):
    run = await start(terminal, folder, collector)
    await run.do("steps(1, 20)")
    await collector.poll()
    assert (collector.reading(run).step, collector.reading(run).loss) == (20, 5)
    assert (await collector.tail(run))[-1] == "step 20/300 loss 5.0000"
    await run.do(f"steps(21, 25); {CRASH}")
    terminal.type("echo step 77/300 loss 1; touch typed")
    await until((folder / "typed").exists)
    await collector.poll()
    assert collector.told(run, "run_ended")[0].error.text == "ValueError: bad batch"
    assert collector.reading(run).step == 25
    assert (await collector.tail(run))[-1] == "ValueError: bad batch"


@pytest.mark.parametrize(
    ("prompt", "typed"),
    [
        ("ana@box ~/work (main) [$?]> ", True),
        ("box% ", True),
        (r"[\t] work # ", True),
        (r"work on main took \#s\n\342\235\257 ", True),
        (r"\342\225\255\342\224\200 work\n> ", True),
        ("work $(test $? = 0 || echo failed) > ", False),
    ],
)
async def test_no_prompt_nor_what_follows_it_is_a_last_message(
    children, folder, collector, prompt, typed
):
    terminal, run = Tmux(children, folder), Puppet(folder)
    terminal.open(f"env PS1='{prompt}' HISTFILE=/dev/null bash --norc")
    await until(lambda: terminal.ask("capture-pane", "-p").strip())
    terminal.type(run.command)
    await collector.follow(await run.started())
    await run.do("steps(1, 20); sys.exit('no data')")
    await until(lambda: not terminal.ask("capture-pane", "-p").strip().endswith("no data"))
    if typed:
        terminal.type("echo not for the channel; touch typed")
        await until((folder / "typed").exists)
    await collector.poll()
    assert (await collector.tail(run))[-1] == "no data"


async def test_a_run_that_saves_on_ctrl_c_has_not_finished(terminal, folder, collector):
    run = await start(terminal, folder, collector)
    await run.do("import signal; signal.signal(2, lambda *_: (print('saved'), sys.exit()))")
    await run.do("steps(1, 20)")
    await collector.poll()
    terminal.type("\x03")
    await until(lambda: not run.is_alive())
    await collector.poll()
    (ended,) = collector.told(run, "run_ended")
    assert (ended.outcome, ended.stopped_by) == ("cancelled", "ctrl_c")


@pytest.mark.parametrize("line", ["{}", "sh -c '{}; :'", "for seed in 1; do {}; done"])
async def test_an_earlier_runs_steps_and_error_are_not_this_runs(
    terminal, folder, collector, line, monkeypatch
):
    monkeypatch.setattr(panes, "TICKS_PER_SECOND", 0)  # as if the pane were old
    earlier, run = Puppet(folder, "earlier"), Puppet(folder)
    terminal.open()
    terminal.type(earlier.command)
    await (await earlier.started()).do(f"steps(1, 200); {CRASH}")
    terminal.type(line.format(run.command))
    await collector.follow(await run.started())
    await run.do("print('starting'); print('loading')")
    for width in (30, 120):
        terminal.resize(width)
        await collector.poll()
    assert (collector.reading(run).step, collector.told(run, "error")) == (None, [])
    assert (await collector.tail(run))[-1] == "loading"
    assert "bad batch" not in str(await collector.tail(run))
    await run.do("steps(1, 3)")
    await collector.poll()
    assert collector.reading(run).step == 3


async def test_a_run_that_is_found_late_shows_its_step(terminal, folder, collector, monkeypatch):
    monkeypatch.setattr(panes, "TICKS_PER_SECOND", 0)
    run = Puppet(folder)
    terminal.open()
    terminal.type(run.command)
    await (await run.started()).do("steps(1, 20); print('saving')")
    await collector.follow(run)
    assert collector.reading(run).step == 20


async def test_a_full_history_and_clear_lose_no_step_and_repeat_none(terminal, folder, collector):
    run = await start(terminal, folder, collector)
    await run.do("steps(1, 2500, 9000)")
    await collector.poll()
    await run.do("print('RuntimeError: CUDA out of memory'); steps(2501, 2590, 9000)")
    await collector.poll()
    assert collector.reading(run).recovery.error.kind == "cuda_oom"
    await run.do("os.system('clear'); steps(2591, 2593, 9000)")
    await collector.poll()
    assert collector.reading(run).recovery.number == 1
    shown = [int(line.split()[1].partition("/")[0]) for line in await collector.tail(run)]
    assert shown == list(range(2569, 2594))


async def test_a_redrawn_bar_and_a_wrapped_line_are_read(terminal, folder, collector):
    run = await start(terminal, folder, collector)
    for step in (10, 20, 30):
        bar = f" {step}%|███▎      | {step}/100 [00:05<00:09,  6.37it/s]"
        await run.do(f"print({bar!r}, end='\\r')")
        await collector.poll()
    assert (collector.reading(run).step, await collector.tail(run)) == (30, [bar])
    await run.do("print('x' * 70, 'train_loss=0.123456', 'y' * 55, 'password=hunter2hunter2')")
    await collector.poll()
    (line,) = await collector.tail(run)
    assert "train_loss=0.123456" in line and "hunter2" not in line


@pytest.mark.parametrize(
    ("line", "logs"),
    [
        ("{} > train.log", ["pane", "train.log"]),
        ("{} | tee train.log", ["pane", "train.log"]),
        ("{} 2>&1 | tee train.log", ["train.log"]),
        ("{} 2>&1 | cat", ["pane"]),
        ("script -qc '{}' /dev/null", ["pane"]),
        pytest.param("su --pty root -c '{}'", ["pane"], marks=needs_root),
        ("setsid -f {}", ["pane"]),
    ],
)
async def test_output_is_followed_through_redirections(terminal, folder, collector, line, logs):
    run = await start(terminal, folder, collector, line)
    names = collector.told(run, "run")[-1].logs
    assert [
        "pane" if name.startswith(("tmux", "screen")) else Path(name).name for name in names
    ] == logs
    await run.do("steps(1, 20)")
    await collector.poll()
    await run.do(CRASH)
    await collector.poll()
    assert collector.reading(run).step == 20
    assert collector.told(run, "run_ended")[0].error.text == "ValueError: bad batch"


@pytest.mark.parametrize("inner", ["tmux", "screen"])
async def test_the_inner_of_two_multiplexers_is_read(terminal, folder, collector, inner):
    line = {"tmux": "TMUX= tmux -S inner.sock new {}", "screen": "screen -m {}"}[inner]
    run = await start(terminal, folder, collector, line)
    await run.do("steps(1, 20)")
    await collector.poll()
    assert collector.told(run, "run")[-1].logs[0].startswith(inner)
    assert collector.reading(run).step == 20


async def test_a_pane_that_closes_with_its_run_leaves_its_last_lines(terminal, folder, collector):
    run = Puppet(folder)
    terminal.open(run.command)
    await collector.follow(await run.started())
    await run.do("steps(1, 300)")
    await collector.poll()
    await run.do("exit()")
    await collector.poll()
    assert collector.told(run, "run_ended")[0].outcome == "finished"
    assert (await collector.tail(run))[-1] == "step 300/300 loss 0.3333"


async def test_a_stopped_server_hides_progress_until_it_continues(
    terminal, folder, collector, monkeypatch
):
    monkeypatch.setattr(panes, "_FIRST_RETRY_S", 0)
    run, server = await start(terminal, folder, collector), terminal.pid
    os.kill(server, signal.SIGSTOP)
    await until(lambda: read_stat(server).suspended)
    with monkeypatch.context() as patch:
        patch.setattr(tmux, "TIMEOUT_S", 0.1)
        await run.do("steps(1, 20)")
        await collector.poll()
        await collector.poll()
    assert collector.of(run).progress_unread
    assert "cannot be read" in collector.told(run, "run")[-1].blind_spots[0]
    os.kill(server, signal.SIGCONT)
    await collector.poll()
    assert (collector.reading(run).step, collector.of(run).progress_unread) == (20, False)


async def test_nothing_is_drawn_on_an_attached_terminal(terminal, folder, collector, children):
    run = await start(terminal, folder, collector)
    await run.do("steps(1, 20)")
    master, slave = pty.openpty()
    os.set_blocking(master, False)
    env = {"TERM": "xterm", "SCREENDIR": str(folder / "screens"), "TMUX": ""}
    attach = f"screen -x {terminal.pid}"
    if isinstance(terminal, Tmux):
        attach = f"tmux -S {folder}/tmux.sock set status off \\; attach"
    children.start(f"exec {attach} <>{os.ttyname(slave)} >&0 2>&0", env=env)
    with open(master, "rb", buffering=0) as display, open(slave):  # noqa: PTH123
        drawn = bytearray()
        await until(lambda: drawn.extend(display.read() or b"") or b"step 20/" in drawn)
        for _ in range(4):
            await collector.poll()
        drawn.clear()
        await run.do("print('the end')")
        await collector.poll()
        await until(lambda: drawn.extend(display.read() or b"") or b"the end" in drawn)
        await collector.poll()
        assert display.read() is None and b"gpuward" not in drawn
    assert (await collector.tail(run))[-1] == "the end"


async def test_a_cancel_sees_every_step_that_was_printed(terminal, folder, collector, monkeypatch):
    run = await start(terminal, folder, collector)
    monkeypatch.setattr(panes, "_GAP_S_PER_SERVER", 100)
    await run.do("steps(1, 20)")
    await collector.poll()
    assert collector.reading(run).step is None
    await collector.runs.read(collector.of(run))
    assert collector.reading(run).step == 20


@needs_root
@pytest.mark.parametrize("kind", [Tmux, Screen])
async def test_root_asks_as_the_runs_owner(kind, children, folder, collector, monkeypatch):
    name = kind.__name__.lower()
    os.chown(folder, NOBODY, NOBODY)
    spy = f'echo "$UID" >> {folder}/callers; exec {shutil.which(name)} "$@"'
    (folder / name).write_text(f"#!/bin/bash\n{spy}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setattr(tmux if kind is Tmux else screen, "find_program", lambda _: folder / name)
    as_nobody = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    run = Puppet(folder, python="/usr/bin/python3")
    kind(children, folder, as_nobody).open(run.command)
    await collector.follow(await run.started())
    await run.do("steps(1, 20)")
    await collector.poll()
    assert collector.reading(run).step == 20
    assert set((folder / "callers").read_text().split()) == {str(NOBODY)}


@needs_root
async def test_a_server_with_mounts_of_its_own_is_not_asked(children, folder, collector):
    run = await start(Tmux(children, folder, ["unshare", "--mount"]), folder, collector)
    assert collector.told(run, "run")[-1].logs == []


async def test_one_call_captures_a_servers_busy_panes(children, folder, collector, monkeypatch):
    server, calls, ask = Tmux(children, folder), [], tmux._Server.ask
    runs = [await start(server, folder, collector, name=name) for name in "abc"]
    await collector.poll()
    monkeypatch.setattr(tmux._Server, "ask", lambda *words: calls.append(words) or ask(*words))
    monkeypatch.setattr("collectors.host.lanes._MAX_QUEUE_WAIT_S", 10)
    for step, run in enumerate(runs, 1):
        await run.do(f"steps(1, {step})")
    await collector.poll()
    assert ([collector.reading(run).step for run in runs], len(calls)) == ([1, 2, 3], 1)

    for run in runs:
        os.utime(f"/proc/{run.pid}/fd/1", (0, time.time() - 20))
    await collector.poll()
    await collector.poll()
    calls.clear()
    await collector.poll()
    assert calls == []

    server.ask("kill-pane", "-t", server.pane)
    await runs[0].do("steps(2, 9)")
    await collector.poll()
    assert collector.reading(runs[0]).step == 9


async def test_a_pager_over_the_pane_is_not_read(children, folder, collector):
    run = await start(Tmux(children, folder), folder, collector)
    await run.do("steps(1, 20); print('\\033[?1049hValueError: in an editor')")
    await collector.poll()
    await run.do("print('\\033[?1049l')")
    await collector.poll()
    assert (collector.reading(run).step, collector.told(run, "error")) == (20, [])


async def test_what_a_pager_covered_from_the_start_is_not_new(children, folder, collector):
    server, run = Tmux(children, folder), Puppet(folder)
    server.open(run.command)
    await (await run.started()).do("print('ValueError: an old one\\n\\033[?1049h')")
    await collector.follow(run)
    await run.do("print('\\033[?1049l')")
    await collector.poll()
    assert collector.told(run, "error") == []
    await run.do("steps(1, 20)")
    await collector.poll()
    assert collector.reading(run).step == 20


async def test_a_pane_that_was_given_another_command_is_not_read(children, folder, collector):
    run, other = (
        await start(server := Tmux(children, folder), folder, collector),
        Puppet(folder, "b"),
    )
    server.ask("respawn-pane", "-k", "-t", server.pane, other.command)
    await (await other.started()).do("steps(1, 20)")
    await until(lambda: not run.is_alive())
    await collector.poll()
    assert collector.reading(run).step is None


async def test_epoch_times_from_a_pane_are_the_runs_own(terminal, folder, collector):
    run = await start(terminal, folder, collector)
    await run.do("print('Epoch 1/9, train loss 0.5, time: 31.5s')")
    await collector.poll()
    assert [(each.seconds, each.own) for each in collector.told(run, "epoch")] == [(31.5, True)]


async def test_a_tmux_that_refuses_is_named(children, folder, collector, monkeypatch):
    install_script(folder, "tmux", "echo protocol version mismatch; exit 1")
    monkeypatch.setattr(tmux, "_client", lambda *_: str(folder / "tmux"))
    run = await start(Tmux(children, folder), folder, collector)
    described = collector.told(run, "run")[-1]
    assert "another version" in described.blind_spots[0] and not described.bare_terminal


@pytest.mark.parametrize(
    ("line", "is_bare"),
    [("{}", True), ("{} | cat", True), ("{} > train.log", False), ("script -qfc '{}' log", False)],
)
async def test_a_bare_terminal_is_named(children, folder, collector, line, is_bare):
    run = Puppet(folder)
    master, slave = pty.openpty()
    with open(master), open(slave):  # noqa: PTH123
        tty = os.ttyname(slave)
        children.start(f"exec <>{tty} >&0 2>&0; {line.format(run.command)}", cwd=folder)
        await collector.follow(await run.started())
    described = collector.told(run, "run")[-1]
    assert described.bare_terminal is is_bare is not bool(described.logs)
    assert ("start it in tmux or screen" in described.blind_spots[0]) is is_bare


@pytest.mark.parametrize("suspend", [False, True])
async def test_what_is_typed_beside_a_run_is_not_its_last_message(
    terminal, folder, collector, suspend
):
    run = await start(terminal, folder, collector, "{}" if suspend else "{} &")
    await run.do("steps(1, 20)")
    await collector.poll()
    if suspend:
        terminal.type("\x1a")
        await until(lambda: read_stat(run.pid).suspended)
    terminal.type(f"echo not for the channel; touch typed{'; fg' * suspend}")
    await until((folder / "typed").exists)
    await run.do("pass")
    await collector.poll()
    await run.do("sys.exit(1)")
    await collector.poll()
    error = collector.told(run, "run_ended")[0].error
    assert "channel" not in str(error) and "ana@box" not in str(error)
