"""A real PyTorch run is stopped only after a save that is new, whole and its own."""

import asyncio
import os
import re

import pytest

from tests.support.processes import needs_module, until

pytestmark = [pytest.mark.heavy, needs_module("torch")]


class Scripted:
    """`scripted_train.py` under a real bot, whose terminal the test types into."""

    def __init__(self, machine):
        self._machine, self.folder = machine, machine.folder

    async def start(self, *saves, output_dir="out", settings=None):
        """Start the run, and have it make each of the given saves."""
        self.bot = await self._machine.serve(settings)
        self.process = self._machine.start("scripted_train.py", f"--output_dir {output_dir}")
        self._machine.place([self.process.pid])
        await self.bot.run_where()
        for code in saves:
            await self.do(code)
            await asyncio.sleep(1.5)
        if saves:
            await self.bot.run_where(lambda run: run["checkpoint"], 30)

    async def do(self, code):
        """Run code between two steps. Returns when it has finished, or has called `hold()`."""
        (self.folder / "draft").write_text(code)
        order = (self.folder / "draft").rename(self.folder / "order.py")
        await until(lambda: not order.exists() or (self.folder / "holding").exists(), 60)

    def release(self):
        (self.folder / "holding").unlink()

    async def choose(self, label):
        prompts = self.bot.output.count("Type a number")
        self.bot.type(f"/cancel {self.process.pid}")
        await until(lambda: self.bot.output.count("Type a number") > prompts)
        self.bot.type(label)

    async def arm(self):
        await self.choose("Cancel after next checkpoint")
        await self.bot.prints("after its next checkpoint")
        await until(lambda: list(self.bot.state_dir.glob("cancels/*.json")))

    async def is_spared(self, reason):
        """Wait until the owner is told why nothing counts, and check that the run lives."""
        await until(lambda: reason in self.bot.output or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.bot.output

    async def is_saved_as(self, name):
        await self.bot.prints("Saved and cancelled", 60)
        assert re.search(rf"Checkpoint: \S*/{name}", self.bot.output), self.bot.output
        assert self.process.wait(10) == -9


@pytest.fixture
def run(machine):
    return Scripted(machine)


NUMBERED = "save(f'ckpt_step{step}.pt')"


async def test_a_small_dump_and_a_copy_are_not_saves(run):
    await run.start(NUMBERED, NUMBERED)
    await run.arm()
    await run.do(
        "torch.save(torch.ones(4, 4), out / 'attn_step7050.pt')\n"
        "shutil.copy(max(out.glob('ckpt*')), out / 'backup.pt')\n"
        "shutil.copy(max(out.glob('ckpt*')), out / 'ckpt_step90000.pt')"
    )
    await run.is_spared("ckpt_step90000.pt appeared, but does not count: it is a copy of")
    assert "attn_step7050.pt appeared, but does not count" in run.bot.output
    assert "backup.pt appeared, but does not count" in run.bot.output
    await run.do("save('ckpt_step90001.pt')")
    await run.is_saved_as("ckpt_step90001.pt")


async def test_the_first_file_of_a_first_save_is_not_the_save(run):
    await run.start(settings={"cancel.save_timeout": 5})
    await run.arm()
    await run.do("save('model_500.pt'); hold(); save('optimizer_500.pt')")
    await run.is_spared("the run has logged no later step since writing it")
    run.release()
    await run.is_saved_as("model_500.pt")
    assert (run.folder / "out/optimizer_500.pt").exists()


async def test_a_background_save_of_several_names_needs_them_all(run):
    both = "save(f'unet_step{step}.pt'); save(f'vae_step{step}.pt')"
    await run.start(both, both)
    await run.arm()
    await run.do(
        "in_background(lambda: save('unet_step9000.pt'), hold, lambda: save('vae_step9000.pt'))"
    )
    await run.is_spared("the run's earlier saves came with vae_step")
    run.release()
    await run.is_saved_as("(unet|vae)_step9000.pt")


PAUSE_BEFORE_METADATA = """
from torch.distributed.checkpoint.filesystem import _FileSystemWriter as Writer
finish = Writer.finish
Writer.finish = lambda *args, **options: (hold(), finish(*args, **options))
in_background(lambda: save_sharded('last'))
"""


async def test_shards_beside_the_previous_metadata_are_not_a_save(run):
    await run.start("save_sharded('last')", "save_sharded('last')")
    await run.arm()
    await run.do(PAUSE_BEFORE_METADATA)
    await run.is_spared("last appeared, but does not count")
    run.release()
    await run.is_saved_as("last")


async def test_a_file_that_is_still_open_is_not_a_save(run):
    await run.start(NUMBERED, NUMBERED)
    await run.arm()
    await run.do("save('ckpt_step9000.pt'); file = (out / 'ckpt_step9000.pt').open('ab')")
    await run.is_spared("the run has a file of it open for writing")
    await run.do("file.close()")
    await run.is_saved_as("ckpt_step9000.pt")


OVERWRITE_SLOWLY = """
data = (out / 'last.pt').read_bytes()
with (out / 'last.pt').open('wb', buffering=0) as file:
    file.write(data[:1000]); hold(); file.write(data[1000:])
"""


async def test_cancel_now_warns_of_a_checkpoint_in_place_and_lets_its_write_end(run):
    await run.start("save('last.pt')")
    size = (run.folder / "out/last.pt").stat().st_size
    await run.do(OVERWRITE_SLOWLY)
    await run.choose("Cancel now")
    assert "It overwrites its only checkpoint" in run.bot.output
    await run.is_spared("It may be overwriting")
    run.release()
    await until(lambda: run.process.poll() == -9)
    assert (run.folder / "out/last.pt").stat().st_size == size


async def test_a_second_cancel_now_kills_a_run_that_hangs_while_overwriting(run):
    await run.start("save('last.pt')")
    await run.do(OVERWRITE_SLOWLY)
    await run.choose("Cancel now")
    await run.is_spared("may destroy that checkpoint")
    await run.choose("Cancel now")
    await run.bot.prints("last.pt is incomplete")
    assert run.process.wait(10) == -9


async def test_an_overdue_wait_offers_to_save_on_demand(run):
    on_sigterm = "signal.signal(signal.SIGTERM, lambda *_: (save('interrupted.pt'), exit()))"
    await run.start(on_sigterm + "\n" + NUMBERED, NUMBERED)
    await run.arm()
    await run.is_spared("Nothing that looks like a checkpoint has appeared")
    await run.choose("Save and cancel")
    await run.bot.prints("Saved and cancelled")
    assert "interrupted.pt" in run.bot.output
    assert run.process.wait(10) == 0


async def test_a_folder_whose_name_is_not_utf_8(run):
    await run.start(NUMBERED, output_dir=os.fsdecode(b"caf\xe9"))
    await run.arm()
    await run.do("save('ckpt_step9000.pt')")
    await run.is_saved_as("ckpt_step9000.pt")


async def test_a_log_that_is_behind_is_not_taken_for_no_loss(run):
    await run.start("options.quiet = True", NUMBERED)
    await run.choose("Cancel now")
    await run.bot.prints("Last good checkpoint")
    assert "steps lost" not in run.bot.output
    assert "its log shows no later step, but may be behind" in run.bot.output
