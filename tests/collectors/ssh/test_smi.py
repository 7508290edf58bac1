import pytest

from collectors.ssh.smi import read_report
from tests.support.sshd import smi_gpu, smi_process, smi_report


def xml(**elements):
    return "".join(f"<{name}>{text}</{name}>" for name, text in elements.items())


def gpu(text):
    return read_report(smi_report(text)).gpus[0]


def test_gpus_are_numbered_in_order_whatever_their_minor_numbers():
    gpus = read_report(smi_report(xml(minor_number=3) + smi_gpu(41), xml(minor_number=0))).gpus
    assert [(each.index, each.minor) for each in gpus] == [(0, 3), (1, 0)]
    assert (gpus[0].util, gpus[0].mem_used_mib, gpus[0].mem_total_mib) == (90, 8000, 40960)


@pytest.mark.parametrize(
    "power",
    [
        xml(power_readings=xml(power_draw="61.50 W", power_limit="300.00 W")),
        xml(gpu_power_readings=xml(power_draw="61.50 W", current_power_limit="300.00 W")),
        xml(
            module_power_readings=xml(instant_power_draw="900 W", current_power_limit="999 W"),
            gpu_power_readings=xml(
                average_power_draw="N/A", instant_power_draw="61.5 W", current_power_limit="300 W"
            ),
        ),
        xml(
            gpu_power_readings=xml(
                average_power_draw="61.5 W",
                gpu_ceiling_power_limit=xml(current_power_limit="300 W", max_power_limit="700 W"),
            )
        ),
    ],
)
def test_power_under_each_drivers_names(power):
    assert (gpu(power).power_w, gpu(power).power_limit_w) == (61.5, 300)


@pytest.mark.parametrize("said", ["N/A", "[N/A]", "Deprecated in 12.4", "nan", "1e999 %", ""])
def test_what_is_no_number_is_unknown_and_costs_one_field(said):
    found = gpu(xml(utilization=xml(gpu_util=said), temperature=xml(gpu_temp="40 C")))
    assert (found.util, found.temperature_c, found.lost) == (None, 40, False)
    assert (found.clock_reasons, found.ecc_uncorrected, found.remap) == (None, None, None)


@pytest.mark.parametrize(
    ("said", "mem_util"), [("37 %", 37), ("0 %", 0), ("N/A", None), ("GPU is lost", None)]
)
def test_memory_utilisation(said, mem_util):
    assert gpu(xml(utilization=xml(gpu_util="100 %", memory_util=said))).mem_util == mem_util


@pytest.mark.parametrize("word", ["event", "throttle"])
def test_clock_reasons_become_the_drivers_bits(word):
    states = {"gpu_idle": "Not Active", "hw_slowdown": "Active", "sw_thermal_slowdown": "Active"}
    reasons = xml(**{f"clocks_{word}_reason_{name}": state for name, state in states.items()})
    assert gpu(xml(**{f"clocks_{word}_reasons": reasons})).clock_reasons == 0x28


@pytest.mark.parametrize(
    "volatile",
    [
        xml(single_bit=xml(total=9), double_bit=xml(device_memory=3, total=3)),
        xml(dram_correctable=9, dram_uncorrectable=2, sram_uncorrectable=1),
        xml(dram_uncorrectable=2, sram_uncorrectable_parity=1, sram_uncorrectable_secded="N/A"),
    ],
)
def test_only_volatile_uncorrected_errors_count(volatile):
    errors = xml(ecc_errors=xml(volatile=volatile, aggregate=xml(dram_uncorrectable=50)))
    assert gpu(errors).ecc_uncorrected == 3


@pytest.mark.parametrize(
    ("text", "remap"),
    [
        (xml(remapped_rows=xml(remapped_row_pending="No", remapped_row_failure="No")), "ok"),
        (xml(remapped_rows=xml(remapped_row_pending="No", remapped_row_failure="Yes")), "failed"),
        (xml(remapped_rows="N/A", retired_pages=xml(pending_blacklist="Yes")), "pending"),
    ],
)
def test_remapped_rows(text, remap):
    assert gpu(text).remap == remap


@pytest.mark.parametrize(
    ("text", "action"),
    [
        (xml(gpu_recovery_action="None"), 0),
        (xml(gpu_recovery_action="Reset"), 1),
        (xml(gpu_recovery_action="Reboot"), 2),
        (xml(gpu_recovery_action="Drain P2P"), 3),
        (xml(gpu_recovery_action="Drain and Reset"), 4),
        (xml(gpu_recovery_action="N/A"), None),
        (xml(gpu_recovery_action="Requested functionality has been deprecated"), None),
        (xml(gpu_reset_status=xml(reset_required="No", drain_and_reset_recommended="No")), 0),
        (xml(gpu_reset_status=xml(reset_required="Yes", drain_and_reset_recommended="No")), 1),
        (xml(gpu_reset_status=xml(reset_required="No", drain_and_reset_recommended="Yes")), 4),
        (xml(gpu_reset_status=xml(reset_required="N/A")), None),
        ("", None),
    ],
)
def test_the_recovery_action(text, action):
    assert gpu(text).recovery_action == action


@pytest.mark.parametrize("said", ["GPU requires reset", "[GPU requires reset]"])
def test_readings_that_ask_for_a_reset(said):
    broken, sound = read_report(smi_report(xml(uuid=said, performance_state=said), smi_gpu())).gpus
    assert (broken.reset_required, broken.uuid, sound.reset_required) == (True, None, False)
    assert not gpu(smi_gpu(smi_process(41, name=said))).reset_required


@pytest.mark.parametrize("said", ["GPU is lost", "Unknown Error"])
def test_a_lost_gpu_does_not_look_free_or_hide_the_others(said):
    broken = xml(utilization=xml(gpu_util=said), processes="\n")
    lost, sound = read_report(smi_report(broken, smi_gpu())).gpus
    assert (lost.lost, lost.processes, lost.util) == (True, None, None)
    assert (sound.lost, sound.processes) == (False, [])


@pytest.mark.parametrize("text", ["", xml(processes="N/A"), xml(processes="Unknown Error")])
def test_a_failed_process_query_is_not_an_empty_list(text):
    assert gpu(text).processes is None


def test_impossible_pids_make_the_list_partial():
    found = gpu(smi_gpu(0, 4294967295, 41))
    assert ([each.pid for each in found.processes], found.processes_partial) == ([41], True)


def test_mig_slices_have_their_own_memory_and_processes():
    devices = "".join(
        xml(mig_device=xml(gpu_instance_id=instance, fb_memory_usage=xml(used=f"{instance} MiB")))
        for instance in (3, 3, 5)
    )
    found = gpu(xml(mig_devices=devices) + smi_gpu(smi_process(41, instance=5), util="N/A"))
    assert [(each.id, each.mem_used_mib) for each in found.slices] == [(3, 3), (5, 5)]
    assert (found.mem_used_mib, found.util, found.processes[0].slice) == (8000, None, 5)


@pytest.mark.parametrize(
    ("kind", "name", "mem_mib", "graphics"),
    [
        ("G", "/usr/lib/xorg/Xorg", 4000, True),
        ("C+G", "/opt/browser/chrome --type=gpu-process", 200, True),
        ("C+G", "/envs/rl/bin/python3.11", 200, False),
        ("C+G", "ray::Worker", 200, False),
        ("C+G", "/opt/simulator", 9000, False),
        ("M+C", "./solver", 200, False),
        ("C", "a<b> && \x1b GPU is lost", 200, False),
    ],
)
def test_which_processes_only_draw(kind, name, mem_mib, graphics):
    found = gpu(smi_gpu(smi_process(41, mem_mib, kind, name)))
    assert (found.processes[0].graphics, found.lost) == (graphics, False)


def test_a_pid_that_draws_and_computes_is_listed_once():
    entries = [smi_process(41, kind="G"), smi_process(41), smi_process(41, kind="G")]
    assert [each.graphics for each in gpu(smi_gpu(*entries)).processes] == [False]


def test_warnings_around_the_report_are_ignored():
    assert read_report(f"WARNING: infoROM\n{smi_report(smi_gpu())}oops").health.state == "ok"


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("Failed to initialize NVML: Driver/library version mismatch\n", "mismatch"),
        ("Failed to initialize NVML: Unknown Error\n", "blind"),
        ("No devices were found\n", "absent"),
        (smi_report(smi_gpu())[:-40], "blind"),
        ("", "blind"),
    ],
)
def test_a_failure_leaves_the_gpus_unknown(text, state):
    sample = read_report(text)
    assert (sample.health.state, sample.gpus) == (state, None)
