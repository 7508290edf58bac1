"""The evidence for a save, on real files and a real process, with a supplied log and clock."""

import asyncio
import io
import os
import signal
import time
import zipfile
from dataclasses import replace
from functools import partial

import psutil
import pytest

from collectors.cancel import stopper
from collectors.cancel.observations import Progress
from collectors.cancel.reader import SaveReader
from collectors.host.processes import read_process
from collectors.requests import KillGuard
from collectors.run_files.locate import ProcessSource
from collectors.run_files.view import RunFiles
from collectors.runs.local import describe
from tests.support.processes import until

KEY = "cancel"


class Run:
    """A sleeping process whose saves, log and time the test controls."""

    def __init__(self, process, folder):
        self.process, self.out = process, folder / "out"
        self.now, self.step, self.log_gap_s = time.time(), 1, 1.0
        self.error, self.logs_true_steps = None, False
        self.stopper = stopper.Stopper(folder / "plans")
        self.files = RunFiles(output_dirs=(self.out,))

    def save(self, *names, size=4000, content=None):
        for name in names:
            buffer = io.BytesIO()
            with zipfile.ZipFile(buffer, "w") as archive:
                archive.writestr("weights", os.urandom(size))
            (self.out / name).parent.mkdir(parents=True, exist_ok=True)
            (self.out / name).write_bytes(content or buffer.getvalue())
            self.now += 0.01
            os.utime(self.out / name, (self.now, self.now))

    async def request(self, **options):
        root = read_process(self.process.pid)
        local = describe(root, [root], "gpu1", time.time() - 60, in_jobs=False)
        source = ProcessSource(local, [], from_the_start=True)
        await self.stopper.prepare(KEY, source, self.files, None, for_sigterm=False, **options)

    async def status(self):
        async def read_progress():
            step = self.step if self.logs_true_steps else None
            return Progress(self.step and str(self.step), self.log_gap_s, self.error, step)

        return await self.stopper.status(KEY, self.files, None, read_progress)

    async def saved_after(self, seconds, *, training=True):
        """The name of the save that counts once that much time has passed, or None."""
        await self.status()
        self.now += seconds
        if training and self.step:
            self.step += 1
        status = await self.status()
        return status.saved and status.saved.path.removeprefix(f"{self.out}/")

    async def reason(self):
        return (await self.status()).doubts[-1].reason

    async def exit(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
async def run(children, tmp_path, monkeypatch):
    process = children.start("trap '' TERM; exec sleep 600")
    await until(lambda: psutil.Process(process.pid).name() == "sleep")
    run = Run(process, tmp_path)
    monkeypatch.setattr(stopper, "SaveReader", partial(SaveReader, now=lambda: run.now))
    return run


async def test_a_familiar_save_counts_only_once_the_run_has_moved_on(run):
    run.save("ckpt_step100.pt")
    await run.request()
    run.save("ckpt_step200.pt")
    assert await run.saved_after(3600, training=False) is None
    assert "no later step" in await run.reason()
    assert await run.saved_after(0.1) == "ckpt_step200.pt"


@pytest.mark.parametrize(
    ("name", "size", "reason"),
    [
        ("attn_step7050.pt", 100, "not those of a checkpoint"),
        ("backup.pt", 4000, "not those of a checkpoint"),
        ("model_step300.safetensors.pt", 1000, "and the run's checkpoint ckpt_step"),
        ("heads_step300.pt", 4000, "not named like the run's checkpoint"),
        ("ckpt_step300.pt", 2000, "and the run's earlier saves are"),
        ("ckpt_step150.pt", 4000, "its step is not later than that of ckpt_step200.pt"),
    ],
)
async def test_what_does_not_resemble_the_earlier_saves_never_counts(run, name, size, reason):
    run.save("ckpt_step100.pt", "ckpt_step200.pt")
    await run.request()
    run.save(name, size=size)
    assert await run.saved_after(3600) is None
    assert reason in await run.reason()
    assert (await run.status()).last_good.step == 200


@pytest.mark.parametrize("name", ["last.pt", "model.pt", "ckpt_step900.pt"])
async def test_old_content_never_counts(run, name):
    run.save("last.pt")
    await run.request()
    run.save(name, content=(run.out / "last.pt").read_bytes())
    assert await run.saved_after(3600) is None


async def test_a_dump_that_the_run_always_makes_is_not_its_checkpoint(run):
    run.save("ckpt_step100.pt")
    run.save("heads_step110.pt", "heads_step120.pt", size=100)
    await run.request()
    run.save("heads_step130.pt", size=100)
    assert await run.saved_after(3600) is None
    assert (await run.status()).last_good.step == 100


async def test_a_first_save_waits_longer_and_the_second_does_not(run):
    await run.request()
    run.save("model_step100.pt")
    assert await run.saved_after(5) is None
    run.save("model_step200.pt")
    assert await run.saved_after(1) == "model_step200.pt"


@pytest.mark.parametrize(("name", "counts"), [("last.pt", True), ("heads_step5.pt", False)])
async def test_a_first_save_counts_in_time_only_if_it_looks_like_a_model(run, name, counts):
    await run.request()
    run.save(name)
    assert await run.saved_after(20) == (name if counts else None)


async def test_files_overwritten_in_the_background_count_only_as_one_save(run):
    run.save("model.pt", "optimizer.pt")
    await run.request()
    run.save("model.pt")
    assert await run.saved_after(100) is None
    assert "still holds optimizer.pt" in await run.reason()
    run.save("optimizer.pt")
    assert await run.saved_after(101) == "model.pt"
    run.save("model.pt")  # both are newer than the request now, but they are of different steps
    assert await run.saved_after(5) is None


@pytest.mark.parametrize(
    ("step", "log_gap_s", "too_soon_s", "enough_s"), [(None, None, 0.5, 1), (1, 600, 20, 15)]
)
async def test_with_no_log_or_a_sparse_one_time_stands_in(
    run, step, log_gap_s, too_soon_s, enough_s
):
    run.step, run.log_gap_s = step, log_gap_s
    run.save("ckpt_step100.pt")
    await run.request()
    run.save("ckpt_step200.pt")
    assert await run.saved_after(too_soon_s, training=False) is None
    assert await run.saved_after(enough_s, training=False) == "ckpt_step200.pt"


async def test_a_log_that_moves_only_with_a_save_does_not_block_the_cancel(run):
    run.save("last.pt")
    await run.request()
    for expected in (None, "last.pt"):
        run.step += 1  # "Epoch 2", printed just before the save
        run.save("last.pt")
        assert await run.saved_after(5, training=False) == expected


async def test_a_save_between_the_request_and_the_signal_is_not_the_requested_one(run):
    run.save("ckpt_step100.pt")
    await run.request()
    run.save("ckpt_step200.pt")
    await run.stopper.signal(KEY)
    await run.exit()
    status = await run.status()
    assert (status.saved, status.last_good.step) == (None, 200)


async def test_a_save_that_a_signal_causes_may_have_any_name(run):
    run.save("ckpt_step100.pt")
    await run.request()
    await run.stopper.signal(KEY)
    run.save("preempted.pt")
    await run.exit()
    assert await run.saved_after(0) == "preempted.pt"


async def test_being_killed_is_not_moving_on(run):
    run.save("ckpt_step100.pt")
    await run.request()
    run.save("ckpt_step200.pt")
    await run.stopper.end(KEY)
    run.process.wait()
    assert await run.saved_after(3600, training=False) is None


async def test_a_save_that_begins_at_the_last_moment_holds_the_kill_back(run, monkeypatch):
    run.save("last.pt")
    await run.request()
    run.save("last.pt")
    assert await run.saved_after(1) == "last.pt"
    guard, pause = KillGuard(written=(await run.status()).written), run.stopper.pauses.pause
    monkeypatch.setattr(
        run.stopper.pauses, "pause", lambda ids: (run.save("last.pt", content=b"PK"), pause(ids))
    )
    assert not await run.stopper.freeze(KEY, guard)
    await until(lambda: psutil.Process(run.process.pid).status() == psutil.STATUS_SLEEPING)


@pytest.mark.parametrize("folder_is_named", [True, False])
async def test_a_next_save_that_is_only_a_folder_so_far_holds_the_kill_back(run, folder_is_named):
    run.save("step_100/model.pt")
    if not folder_is_named:  # only the run's next read will show that the new folder is its own
        run.files = replace(run.files, own_saves=(run.out / "step_100", run.out / "step_200"))
    await run.request()
    run.save("step_200/model.pt")
    assert await run.saved_after(1) == "step_200"
    guard = KillGuard(written=(await run.status()).written)
    (run.out / "step_300").mkdir()
    assert not await run.stopper.freeze(KEY, guard)
    assert (await run.status()).growing


@pytest.mark.parametrize(
    ("next_save", "may_kill"),
    [("step_300.tmp", True), ("step_300", False), ("optimizer_200.tmp", False)],
)
async def test_only_a_next_save_under_a_temporary_name_allows_the_kill(run, next_save, may_kill):
    run.save("step_100/model.pt")
    await run.request()
    run.save("step_200/model.pt")
    assert await run.saved_after(1) == "step_200"
    run.save(f"{next_save}/model.pt", content=b"PK")
    status = await run.status()
    run.save(f"{next_save}/model.pt", content=b"PK\3\4")
    assert status.growing is not may_kill
    assert await run.stopper.freeze(KEY, KillGuard(written=status.written)) is may_kill


async def test_a_frozen_run_is_continued_by_a_restarted_collector(run, tmp_path):
    await run.request()
    assert await run.stopper.freeze(KEY, KillGuard())
    assert psutil.Process(run.process.pid).status() == psutil.STATUS_STOPPED
    stopper.Stopper(tmp_path / "plans").thaw(KEY)
    await until(lambda: psutil.Process(run.process.pid).status() == psutil.STATUS_SLEEPING)


async def test_a_run_that_its_owner_stopped_is_not_continued(run):
    await run.request()
    run.process.send_signal(signal.SIGSTOP)
    await until(lambda: psutil.Process(run.process.pid).status() == psutil.STATUS_STOPPED)
    assert await run.stopper.freeze(KEY, KillGuard())
    run.stopper.thaw(KEY)
    await asyncio.sleep(0.1)
    assert psutil.Process(run.process.pid).status() == psutil.STATUS_STOPPED


@pytest.mark.parametrize("is_copy", [True, False])
async def test_large_saves_whose_samples_match_are_compared_whole(run, is_copy):
    content = bytearray(b"weights " * 2**20)
    run.now -= 20  # its format cannot be checked, so it must be quiet
    run.save("ckpt_step100.pt", content=content)
    await run.request()
    content[2**22 + 10_000] += not is_copy
    run.now += 21
    run.save("ckpt_step200.pt", content=content)
    assert await run.saved_after(20) == (None if is_copy else "ckpt_step200.pt")


@pytest.mark.parametrize(
    ("existing", "counts"),
    [("ckpt_step200.pt", False), ("last.pt", False), ("base_model.pt", True)],
)
async def test_a_resumed_runs_first_save_is_compared_with_what_it_resumed_from(
    run, existing, counts
):
    run.save(existing, size=100_000)
    os.utime(run.out / existing, (run.now - 3600, run.now - 3600))
    await run.request()
    run.save("head_weights_step247.pt")
    assert await run.saved_after(20) == ("head_weights_step247.pt" if counts else None)


async def test_averaged_weights_between_checkpoints_are_not_a_checkpoint(run):
    run.save("checkpoint_step10.pt", "checkpoint_step20.pt", size=12_000)
    run.save("ema_step30.pt", "ema_step60.pt")
    await run.request()
    run.save("ema_step90.pt")
    assert await run.saved_after(3600) is None


@pytest.mark.parametrize(
    ("error", "counts"),
    [("NameError: name 'optimiser' is not defined", False), ("SignalException: got 15", True)],
)
async def test_a_first_save_on_a_signal_does_not_count_if_the_run_crashed(run, error, counts):
    await run.request()
    await run.stopper.signal(KEY)
    run.save("model_step50.pt")
    run.error = error
    await run.exit()
    assert await run.saved_after(0) == ("model_step50.pt" if counts else None)


async def test_a_name_whose_number_is_not_a_step_can_be_saved_over(run):
    run.save("checkpoint_48213.pt")
    await run.request()
    run.save("checkpoint_48213.pt")
    assert await run.saved_after(1) == "checkpoint_48213.pt"
    assert (await run.status()).saved.step is None


@pytest.mark.parametrize(
    ("others", "has_saved", "may_kill"),
    [((), True, False), (("ckpt_step100.pt",), True, True), ((), False, True)],
    ids=["deleted-its-last", "keeps-its-last", "never-saved"],
)
async def test_cancel_now_waits_for_the_only_checkpoint(run, others, has_saved, may_kill):
    run.save(*others)
    run.save("ckpt_step200.pt", content=b"PK")
    await run.request(has_saved=has_saved)
    assert await run.stopper.freeze(KEY, KillGuard()) is may_kill


async def test_a_new_folder_holds_the_kill_back_until_it_is_known_to_be_anothers(run):
    run.save("step_100/model.pt")
    run.files = replace(run.files, own_saves=(run.out / "step_100", run.out / "step_200"))
    await run.request()
    run.save("step_200/model.pt")
    (run.out / "step_300").mkdir()
    assert await run.saved_after(10) == "step_200"
    assert (await run.status()).growing
    run.save("step_300/model.pt")
    assert [(await run.status()).growing for _ in range(2)] == [True, False]


async def test_cancel_now_waits_between_the_deletion_of_a_checkpoint_and_the_next(run):
    run.out.mkdir()
    await run.request(has_saved=True)
    assert not await run.stopper.freeze(KEY, KillGuard())
    os.utime(run.out, (run.now - 60, run.now - 60))
    assert await run.stopper.freeze(KEY, KillGuard())


@pytest.mark.parametrize(
    "names",
    [
        ("model_step§_part0.pt", "model_step§_part1.pt", "model_step§_part2.pt"),
        ("model_step§.pt", "opt_state_step§.npz"),
    ],
)
async def test_a_background_save_counts_only_with_its_last_file(run, names):
    def at(step):
        return [name.replace("§", str(step)) for name in names]

    run.save(*at(100), *at(200))
    await run.request()
    run.save(*at(300)[:-1])
    assert await run.saved_after(1) is None
    run.save(at(300)[-1])
    assert await run.saved_after(1) == at(300)[0]


async def test_old_lines_that_are_flushed_during_a_first_save_are_not_progress(run):
    run.logs_true_steps, run.step = True, 41
    await run.request()
    run.save("model_step42.pt")
    assert await run.saved_after(20) is None
    assert await run.saved_after(1) == "model_step42.pt"


async def test_numbered_weights_count_beside_one_optimizer_file(run):
    run.save("model_step100.pt")
    run.save("optimizer.pt", size=12_000)
    await run.request()
    run.save("model_step200.pt")
    run.save("optimizer.pt", size=12_000)
    assert await run.saved_after(1) == "model_step200.pt"
    assert not (await run.status()).growing
    run.save("optimizer.pt", size=12_000)  # the next save has begun
    assert (await run.status()).growing


async def test_adapters_count_beside_the_base_model(run):
    run.save("base_model.pt", size=100_000)
    run.save("adapter_model_step100.pt")
    await run.request()
    run.save("adapter_model_step200.pt")
    assert await run.saved_after(1) == "adapter_model_step200.pt"


async def test_a_log_that_moves_only_as_one_save_replaces_another_does_not_block(run):
    run.save("epoch_1.pt")
    await run.request()
    for epoch, expected in ((2, None), (3, "epoch_3.pt")):
        run.step += 1
        run.save(f"epoch_{epoch}.pt")
        (run.out / f"epoch_{epoch - 1}.pt").unlink()
        assert await run.saved_after(5, training=False) == expected
