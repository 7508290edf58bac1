"""The hook in real processes, with real signals and no packages installed."""

import ast
import os
import shutil
import signal
import subprocess
import sys
from textwrap import dedent

import pytest

from bot.hook import source
from collectors.checkpoints.scan import SENTINEL, CheckpointScanner

PYTHON = os.environ.get("HOOK_TEST_PYTHON", sys.executable)
PRELUDE = """
import multiprocessing, os, signal, threading, time
from contextlib import suppress
from pathlib import Path
from gpuward_hook import SaveOnSigterm, latest_checkpoint

fork = multiprocessing.get_context("fork")

def term():
    os.kill(os.getpid(), signal.SIGTERM)

def save(folder):
    (folder / "weights.json").write_text("[1]")

def announced():
    links = [each for each in Path("/proc/self/fd").iterdir() if each.exists()]
    named = [each for each in links if os.readlink(each) == "/memfd:gpuward-hook (deleted)"]
    return [each.read_text() for each in named]

def in_two_ranks(train):
    flags, barrier = fork.Array("b", 2), fork.Barrier(2)

    def start(rank):
        def any_rank(flag):
            flags[rank] = flag
            barrier.wait()
            answer = any(flags)
            barrier.wait()
            return answer

        train(rank, any_rank)

    ranks = [fork.Process(target=start, args=(rank,), daemon=True) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(20)
    print(*(each.exitcode for each in ranks))
"""


@pytest.fixture
def run(tmp_path):
    def run(script, *, exits=0, env=None):
        (tmp_path / "train.py").write_text(PRELUDE + dedent(script))
        result = subprocess.run(
            [PYTHON, "-S", "-u", "train.py"],
            cwd=tmp_path,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == exits, result.stderr
        return result

    return run


@pytest.fixture
def scan(tmp_path):
    return lambda folder="out": CheckpointScanner().scan([tmp_path / folder])


def test_it_is_written_for_python_3_8():
    tree = ast.parse(source(), feature_version=(3, 8))
    assert ast.unparse(tree.body[1]) == "from __future__ import annotations"


def test_a_signal_saves_at_the_next_safe_point_and_the_scanner_knows_at_once(run, scan):
    result = run("""
        with SaveOnSigterm("out", save, kill_wait=0, total_steps=9) as hook:
            for step in range(1, 10):
                if step == 4:
                    term()
                    print(os.listdir("out"))
                if hook.should_stop(step):
                    break
            print(step, hook.should_stop(step + 1), hook.stopped)
    """)
    assert result.stdout == "[]\n4 True True\n"
    (found,) = scan()
    assert (found.step, found.total_steps, found.complete, found.stopped_early) == (
        4,
        9,
        True,
        True,
    )


def test_the_first_signal_takes_effect_after_three_seconds_whatever_follows(run):
    result = run("""
        time.monotonic = lambda: now
        with SaveOnSigterm("out", save) as hook:
            for now in (100, 102.9, 103):
                term()
                print(hook.should_stop(1))
    """)
    assert result.stdout.split() == ["False", "False", "True"]


def test_repeats_during_and_after_the_save_change_nothing(run, scan):
    run("""
        with SaveOnSigterm("out", lambda folder: (term(), save(folder)), kill_wait=0) as hook:
            for step in (1, 2):
                term()
                hook.should_stop(step)
    """)
    assert [(each.step, each.complete) for each in scan()] == [(1, True)]


def test_a_signal_after_the_block_kills_as_before_and_the_checkpoint_stands(run, scan):
    script = """
        with SaveOnSigterm("out", save, kill_wait=0) as hook:
            term()
            hook.should_stop(1)
        term()
    """
    run(script, exits=-signal.SIGTERM)
    assert [each.complete for each in scan()] == [True]


def test_a_loop_that_ends_before_the_signal_takes_effect_reaches_its_own_save(run, scan):
    result = run("""
        with SaveOnSigterm("out", save, kill_wait=60, total_steps=1) as hook:
            term()
            hook.should_stop(1)
            hook.save(1)
        print(hook.stopped)
    """)
    assert result.stdout == "False\n"
    assert [(each.complete, each.stopped_early) for each in scan()] == [(True, False)]


def test_a_save_that_raises_stays_incomplete_until_that_step_is_saved_again(run, scan, tmp_path):
    script = """
        def failing(folder):
            save(folder)
            raise OSError("disk full")

        with SaveOnSigterm("out", save) as hook:
            for step in (2, 9, 10):
                hook.save(step)
        with SaveOnSigterm("out", failing, kill_wait=0) as hook:
            term()
            hook.should_stop(10)
    """
    assert run(script, exits=1).stderr.endswith("OSError: disk full\n")
    assert (tmp_path / "out/checkpoint-10" / SENTINEL).exists()
    assert [(each.step, each.complete) for each in scan()] == [(2, True), (9, True), (10, False)]

    result = run("""
        Path("out/checkpoint-11").mkdir()
        print(*latest_checkpoint("nowhere"), *latest_checkpoint("out"))
        with SaveOnSigterm("out", save) as hook:
            hook.save(10)
        print(*latest_checkpoint("out"))
    """)
    assert result.stdout == "0 None 9 out/checkpoint-9\n10 out/checkpoint-10\n"


def test_a_folder_with_only_its_state_file_is_not_resumed_from(run):
    result = run("""
        with SaveOnSigterm("out", save) as hook:
            hook.save(5)
        with SaveOnSigterm("out", lambda folder: None) as hook:
            hook.save(6)
        with SaveOnSigterm("out", lambda folder: (folder / "empty").mkdir()) as hook:
            hook.save(7)
        print(*latest_checkpoint("out"))
    """)
    assert result.stdout == "5 out/checkpoint-5\n"


def test_a_state_file_that_the_user_writes_is_kept(run, scan, tmp_path):
    run("""
        def own(folder):
            save(folder)
            (folder / "trainer_state.json").write_text('{"epoch": 2}')

        with SaveOnSigterm("out", own) as hook:
            hook.save(5)
    """)
    assert (tmp_path / "out/checkpoint-5/trainer_state.json").read_text() == '{"epoch": 2}'
    assert [(each.step, each.complete) for each in scan()] == [(5, True)]


@pytest.mark.parametrize("previous", ["signal.SIG_DFL", "signal.SIG_IGN", "print"])
@pytest.mark.parametrize("body", ["pass", "raise KeyError"])
def test_the_previous_handler_is_restored(run, previous, body):
    result = run(f"""
        signal.signal(signal.SIGTERM, {previous})
        with suppress(KeyError), SaveOnSigterm("out", save):
            term()
            {body}
        print(signal.getsignal(signal.SIGTERM) == {previous})
    """)
    assert result.stdout == "True\n"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_handler_that_python_cannot_name_is_restored(run, tmp_path):
    library = tmp_path / "handler.so"
    code = """
        #include <signal.h>
        #include <unistd.h>
        static void leave(int number) { _exit(42); }
        __attribute__((constructor)) static void install(void) { signal(SIGTERM, leave); }
    """
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=code, text=True, check=True)
    script = """
        print(signal.getsignal(signal.SIGTERM))
        with SaveOnSigterm("out", save, kill_wait=0) as hook:
            term()
            print(hook.should_stop(1))
        term()
    """
    assert run(script, exits=42, env={"LD_PRELOAD": str(library)}).stdout == "None\nTrue\n"


def test_forked_workers_can_be_terminated_however_early(run):
    result = run("""
        with SaveOnSigterm("out", save, kill_wait=0) as hook:
            for _ in range(20):
                worker = fork.Process(target=time.sleep, args=(2,))
                worker.start()
                worker.terminate()
                worker.join()
                print(worker.exitcode)
            print(hook.should_stop(1))
            term()
            print(hook.should_stop(2))
    """)
    assert result.stdout.split() == [*["-15"] * 20, "False", "True"]


def test_only_the_open_block_announces_the_folder_and_a_chdir_does_not_move_it(run, scan, tmp_path):
    result = run("""
        with SaveOnSigterm("my runs/é", save) as hook:
            os.chdir("my runs")
            print(announced())
            worker = fork.Process(target=lambda: print(announced()))
            worker.start()
            worker.join()
            hook.save(1)
        print(announced())
    """)
    assert result.stdout == f"['{tmp_path}/my runs/é']\n[]\n[]\n"
    assert [each.complete for each in scan("my runs/é")] == [True]


@pytest.mark.parametrize("output", ["out", "out/node{rank}"])
def test_one_signalled_rank_stops_both_and_the_sentinel_waits_for_the_slower(run, scan, output):
    result = run(f"""
        def train(rank, any_rank):
            def save(folder):
                time.sleep(0.3 * rank)
                assert (folder / "{SENTINEL}").exists()
                (folder / f"rank{{rank}}.json").write_text("[1]")

            with SaveOnSigterm(f"{output}", save, any_rank=any_rank, kill_wait=0) as hook:
                for step in range(1, 10):
                    if (rank, step) == (1, 4):
                        term()
                    if hook.should_stop(step):
                        break

        in_two_ranks(train)
    """)
    assert result.stdout == "0 0\n"
    assert {(each.step, each.complete) for each in scan()} == {(4, True)}
    files = sorted(file.name for each in scan() for file in each.path.glob("rank*"))
    assert files == ["rank0.json", "rank1.json"]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_save_that_raises_on_one_rank_fails_on_both(run, tmp_path, failing):
    result = run(f"""
        def train(rank, any_rank):
            write = (lambda folder: 1 / 0) if rank == {failing} else save
            with SaveOnSigterm("out", write, any_rank=any_rank, kill_wait=0) as hook:
                term()
                hook.should_stop(3)

        in_two_ranks(train)
    """)
    assert result.stdout == "1 1\n"
    assert "ZeroDivisionError" in result.stderr and "Another rank could not save" in result.stderr
    left = {each.name for each in (tmp_path / "out/checkpoint-3").iterdir()}
    assert left == {SENTINEL, "weights.json"}


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("SaveOnSigterm('out', None)", "save must be a function"),
        ("SaveOnSigterm('out', save, kill_wait=float('nan'))", "kill_wait must be 0 or more"),
        ("SaveOnSigterm('out', save, total_steps=1e5)", "total_steps must be an int"),
        ("os.environ['WORLD_SIZE'] = '2'; SaveOnSigterm('out', save)", "Pass any_rank"),
        ("with SaveOnSigterm('train.py/out', save): pass", "Not a directory"),
        ("with SaveOnSigterm('a', save), SaveOnSigterm('b', save): pass", "already open"),
        ("with SaveOnSigterm('out', save) as h: h.should_stop(0.5)", "step must be an int"),
        ("with SaveOnSigterm('out', save) as h: h.save(-1)", "step must be an int"),
        ("with SaveOnSigterm('out', save, any_rank=print) as h: h.should_stop(1)", "returned None"),
        ("SaveOnSigterm('out', save).should_stop(1)", "inside its `with` block"),
        (
            "from concurrent.futures import ThreadPoolExecutor as Pool\n"
            "Pool().submit(SaveOnSigterm('out', save).__enter__).result()",
            "on the main thread",
        ),
    ],
)
def test_a_mistake_is_named_before_any_signal_comes(run, script, said):
    assert said in run(script, exits=1).stderr.splitlines()[-1]
