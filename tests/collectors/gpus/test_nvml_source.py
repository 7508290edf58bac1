"""The real source and the real pynvml, on the stand-in driver."""

import asyncio
import ctypes.util
import sys

import psutil
import pytest

from collectors.gpus.source import NvmlSource
from tests.standins.nvml import Gpu, MigDevice, Process, gpu_uuid
from tests.support.processes import until

LOST = {"*": "GPU_IS_LOST"}


@pytest.fixture
async def open_source(nvml, monkeypatch):
    for name, value in nvml.env.items():
        monkeypatch.setenv(name, value)
    opened = []

    def open_one(**options):
        opened.append(NvmlSource(**{"watch_xids": True, "timeout_s": 30, "retry_s": 0} | options))
        return opened[-1]

    yield open_one
    for source in opened:
        await source.close()


@pytest.fixture
def read(nvml, open_source):
    source = open_source()

    async def read_these(*gpus, **machine):
        nvml.set(gpus, **machine)
        sample = await source.sample()
        assert sample.health.state == "ok"
        return sample.gpus

    return read_these


def readers(parent=None):
    below = psutil.Process(parent).children()
    return [each for each in below if "collectors.gpus.nvml" in " ".join(each.cmdline())]


def listed(gpu):
    return {each.pid: (each.mem_mib, each.graphics, each.slice) for each in gpu.processes}


async def test_every_reading(read):
    busy = Gpu(97, 30_000, 612.5, 71, mem_util=38, minor=6, clock_reasons=0x40, ecc=(5, 2, 50, 20))
    gpu, idle = await read(busy, Gpu())
    assert gpu.model_dump(exclude_defaults=True) == {
        "index": 0,
        "uuid": gpu_uuid(0),
        "name": busy.name,
        "minor": 6,
        "util": 97,
        "mem_util": 38,
        "mem_used_mib": 30_000,
        "mem_total_mib": 81_559,
        "power_w": 612.5,
        "power_limit_w": 700,
        "temperature_c": 71,
        "clock_reasons": 0x40,
        "ecc_uncorrected": 2,
        "remap": "ok",
        "processes": [],
    }
    assert (idle.util, idle.mem_used_mib) == (0, 0)  # without the driver's reserve


async def test_memory_at_rest_is_zero_and_not_unknown(read):
    [gpu] = await read(Gpu(util=100, mem_util=0))
    assert (gpu.util, gpu.mem_util) == (100, 0)


async def test_a_failed_call_costs_its_own_field_alone(read):
    fields = {
        "utilization": {"util", "mem_util"},
        "power": {"power_w"},
        "power_limit": {"power_limit_w"},
        "temperature": {"temperature_c"},
        "memory": {"mem_used_mib", "mem_total_mib"},
        "name": {"name"},
        "minor": {"minor"},
        "reasons": {"clock_reasons"},
        "ecc": {"ecc_uncorrected"},
        "remapped_rows": {"remap"},
    }
    healthy = (await read(Gpu()))[0].model_dump()
    for error in ("NOT_SUPPORTED", "NO_PERMISSION", "UNKNOWN"):
        for call, unknown in fields.items():
            [gpu] = await read(Gpu(fail={call: error}))
            assert gpu.model_dump() == healthy | dict.fromkeys(unknown), (call, error)


async def test_remapped_rows_and_retired_pages(read):
    gpus = await read(
        Gpu(remapped_rows=(0, 1, True, False)),
        Gpu(remapped_rows=(0, 8, True, True)),
        Gpu(remapped_rows=None, retired_pages_pending=True),
    )
    assert [gpu.remap for gpu in gpus] == ["pending", "failed", "pending"]


async def test_the_recovery_action_is_unknown_unless_its_own_field_was_read(read):
    gpus = await read(Gpu(fields={230: 0}), Gpu(fields={230: 4}), Gpu(), Gpu(fields={229: 1}))
    assert [gpu.recovery_action for gpu in gpus] == [0, 4, None, None]


async def test_a_library_without_field_values_costs_only_the_recovery_action(
    nvml, read, open_source
):
    [healthy] = await read(Gpu(util=50, fields={230: 1}))
    library = nvml.folder / "libnvidia-ml.so.1"
    renamed = library.read_bytes().replace(b"GetFieldValues", b"GetFieldValuez")
    library.unlink()  # the first reader has it mapped
    library.write_bytes(renamed)
    [gpu] = (await open_source().sample()).gpus
    assert healthy.recovery_action == 1
    assert gpu == healthy.model_copy(update={"recovery_action": None})


async def test_queries_that_ask_for_a_reset(read):
    gpus = await read(
        Gpu(fail={"temperature": "RESET_REQUIRED"}), Gpu(fail={"*": "RESET_REQUIRED"}), Gpu()
    )
    assert [(gpu.reset_required, gpu.lost) for gpu in gpus] == [(True, False)] * 2 + [
        (False, False)
    ]


@pytest.mark.parametrize("in_container", [True, False])
async def test_unknown_error_in_a_container_names_the_remedy(
    nvml, open_source, monkeypatch, tmp_path, in_container
):
    marker = tmp_path / ".dockerenv"
    monkeypatch.setattr("collectors.gpus.source._CONTAINER_FILES", (marker,))
    monkeypatch.setattr("collectors.gpus.source._CONTAINER_VARIABLES", ())
    if in_container:
        marker.touch()
    nvml.set([Gpu()], fail={"init": "UNKNOWN"})
    health = (await open_source().sample()).health
    assert health.state == "blind" and health.detail.startswith("Unknown Error")
    assert ("Restart it" in health.detail and "CDI" in health.detail) == in_container


async def test_a_lost_gpu_keeps_its_uuid_and_hides_no_other(read):
    await read(Gpu(), Gpu())
    for error in ("GPU_IS_LOST", "UNKNOWN"):
        for handle in (error, "SUCCESS"):
            lost, other = await read(Gpu(fail={"*": error, "handle": handle}), Gpu(util=50))
            assert (lost.lost, lost.uuid, lost.name) == (True, gpu_uuid(0), Gpu().name)
            assert (lost.util, lost.processes, other.lost, other.util) == (None, None, False, 50)
    assert not (await read(Gpu(), Gpu()))[0].lost


async def test_no_two_gpus_share_a_uuid_when_indexes_shift(read):
    await read(Gpu(uuid="GPU-a"), Gpu(uuid="GPU-b"), Gpu(uuid="GPU-c"))
    gpus = await read(Gpu(uuid="GPU-b"), Gpu(fail=LOST))
    assert [gpu.uuid for gpu in gpus] == ["GPU-b", None]


async def test_an_old_driver_answers_the_old_calls(read):
    new = ["memory.v2", "temperature.v", "reasons.event"]
    new += [f"processes.{kind}.v3" for kind in ("compute", "graphics", "mps")]
    old = Gpu(processes=[Process(7)], clock_reasons=8)
    [gpu] = await read(old, fail=dict.fromkeys(new, "FUNCTION_NOT_FOUND"))
    assert (gpu.mem_used_mib, gpu.temperature_c, gpu.clock_reasons) == (1480, 35, 8)
    assert (listed(gpu), gpu.processes_partial) == ({7: (1000, False, None)}, False)


async def test_unified_memory_and_wsl(read):
    unified, wsl = await read(
        Gpu(util=40, mem_total_mib=None, power_limit_w=None),
        Gpu(name="\udcf8", processes=[Process(7, mem_mib=None)]),
    )
    assert (unified.mem_total_mib, unified.mem_used_mib, unified.util) == (None, None, 40)
    assert (wsl.name, wsl.uuid, listed(wsl)) == (None, gpu_uuid(1), {7: (None, False, None)})


async def test_mig_is_read_slice_by_slice(read):
    denied = {"memory": "NO_PERMISSION", "processes": "NO_PERMISSION"}
    processes = [Process(7, 500, gpu_instance=1), Process(8, 900, gpu_instance=2)]
    slices = [MigDevice(1), MigDevice(2, profile="3g.40gb")]
    [gpu] = await read(Gpu(mig=slices, processes=processes, fail=denied))
    assert (gpu.util, gpu.mem_used_mib, gpu.processes_partial) == (None, None, False)
    assert listed(gpu) == {7: (500, False, 1), 8: (900, False, 2)}
    about = [(each.id, each.profile, each.mem_used_mib) for each in gpu.slices]
    assert about == [(1, "1g.10gb", 500), (2, "3g.40gb", 900)]
    [gpu] = await read(Gpu(mig=[MigDevice(1, fail=denied)], processes=processes[:1], fail=denied))
    assert gpu.processes is None


async def test_process_lists_are_merged(read):
    kinds = {1: "compute", 2: "graphics", 3: "compute+graphics", 4: "mps"}
    [gpu] = await read(Gpu(processes=[Process(pid, kind=kind) for pid, kind in kinds.items()]))
    assert len(gpu.processes) == 4
    assert listed(gpu) == {pid: (1000, pid == 2, None) for pid in kinds}


async def test_a_doubtful_process_list_never_looks_whole(read):
    impossible, failed, compute_failed, mps_failed, without_mps = await read(
        Gpu(processes=[Process(0), Process(7), Process(0xFFFFFFFF)]),
        Gpu(processes=[Process(7)], fail={"processes": "UNKNOWN"}),
        Gpu(processes=[Process(7)], fail={"processes.compute": "UNKNOWN"}),
        Gpu(fail={"processes.mps.v3": "UNKNOWN", "processes.mps.v2": "FUNCTION_NOT_FOUND"}),
        Gpu(fail={"processes.mps": "NOT_SUPPORTED"}),
    )
    assert (list(listed(impossible)), impossible.processes_partial) == ([7], True)
    assert (failed.processes, compute_failed.processes) == (None, None)
    assert (mps_failed.processes_partial, without_mps.processes_partial) == (True, False)


async def test_xids_come_once_and_on_their_own_gpu(nvml, read):
    await read(Gpu(), Gpu(), Gpu(fail=LOST))
    await read(Gpu(), Gpu(), Gpu())
    for gpu, code in ((0, 13), (0, 43), (2, 79)):
        nvml.xid(gpu, code)
    after = (Gpu(), Gpu(fail=LOST), Gpu(fail=LOST))
    assert [gpu.xids for gpu in await read(*after)] == [[13, 43], [], [79]]
    assert [gpu.xids for gpu in await read(*after)] == [[], [], []]


async def test_without_xids_the_driver_is_let_go_between_samples(nvml, open_source):
    nvml.set([Gpu()])
    holding, letting_go = open_source(), open_source(watch_xids=False)
    await asyncio.gather(holding.sample(), letting_go.sample())
    nvml.xid(0, 31)
    assert (await letting_go.sample()).gpus[0].xids == []
    nvml.set([Gpu()], fail={"init": "UNKNOWN"})  # only a source that opens it anew meets this
    assert (await holding.sample()).gpus[0].xids == [31]
    assert (await letting_go.sample()).health.state == "blind"


@pytest.mark.parametrize(
    ("error", "state"),
    [
        ("LIB_RM_VERSION_MISMATCH", "mismatch"),
        ("DRIVER_NOT_LOADED", "absent"),
        ("UNKNOWN", "blind"),
    ],
)
async def test_a_driver_that_will_not_start_is_tried_again(nvml, open_source, error, state):
    source = open_source()
    nvml.set([Gpu()], fail={"init": error})
    sample = await source.sample()
    assert (sample.health.state, sample.gpus, readers()) == (state, None, [])
    nvml.set([Gpu(util=5)])
    assert (await source.sample()).gpus[0].util == 5


async def test_no_gpu_is_not_asked_about_again_at_once(nvml, open_source):
    source = open_source(retry_s=600)
    assert (await source.sample()).health.detail == "No GPU found"
    nvml.set([Gpu()])
    assert (await source.sample()).health.state == "absent"


async def test_no_library():
    source = NvmlSource(watch_xids=True, timeout_s=30)
    sample = await source.sample()
    await source.close()
    if ctypes.util.find_library("nvidia-ml"):
        assert "Library Not Found" not in sample.health.detail
    else:
        assert (sample.health.state, sample.gpus) == ("absent", None)
        assert "Library Not Found" in sample.health.detail


async def test_a_hung_call_is_given_up_and_its_process_replaced(nvml, open_source):
    source = open_source(timeout_s=1.5)

    async def answers():
        return (await source.sample()).gpus

    nvml.set([Gpu()])
    await until(answers)
    nvml.set([Gpu(fail={"utilization": "HANG"})])
    sample = await source.sample()
    assert (sample.health.state, sample.gpus, readers()) == ("hung", None, [])
    nvml.set([Gpu(util=5)])
    assert (await until(answers))[0].util == 5


async def test_an_abandoned_sample_is_not_taken_for_the_next(nvml, open_source):
    source = open_source()
    nvml.set([Gpu()])
    await asyncio.gather(source.sample(), source.sample())
    assert len(readers()) == 1
    nvml.set([Gpu(util=1, fail={"power": "HANG"})])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(source.sample(), 0.2)
    nvml.set([Gpu(util=2)])
    assert (await source.sample()).gpus[0].util == 2


async def test_a_users_own_modules_shadow_nothing(nvml, open_source, tmp_path, monkeypatch):
    for name in ("bot", "collectors", "json", "pynvml"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", ".", str(tmp_path), *sys.path])
    nvml.set([Gpu(util=5)])
    assert (await open_source().sample()).gpus[0].util == 5


PARENT = """
import asyncio, sys
from collectors.gpus.source import NvmlSource

async def main():
    source = NvmlSource(watch_xids=True, timeout_s=600)
    while True:
        print((await source.sample()).health.state, flush=True)
        sys.stdin.readline()

asyncio.run(main())
"""


@pytest.mark.parametrize("hung", [False, True])
async def test_the_reader_ends_when_its_parent_is_killed(nvml, children, hung):
    nvml.set([Gpu()])
    pipes = {"stdin": -1, "stdout": -1, "bufsize": 0}
    with children.start([sys.executable, "-c", PARENT], env=nvml.env, **pipes) as parent:
        try:
            assert parent.stdout.readline() == b"ok\n"
            [reader] = readers(parent.pid)
            if hung:
                nvml.set([Gpu(fail={"utilization": "HANG"})])
                before = reader.num_ctx_switches().voluntary
                parent.stdin.write(b"\n")
                # The stand-in hangs by sleeping again and again.
                await until(lambda: reader.num_ctx_switches().voluntary > before + 5)
        finally:
            parent.kill()

    def ended():
        try:
            return reader.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(ended)
