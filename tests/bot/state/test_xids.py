import re
from pathlib import Path

from bot.state import xids
from bot.state.xids import Need

MANUAL = Path(__file__).parents[3] / "docs/gpu-faults.md"
KNOWN = [code for code in range(1000) if xids.look_up(code).need is not Need.UNKNOWN]


def manual_rows():
    """How the manual's table says that each code is reported."""
    for codes, reported in re.findall(r"^\| ([\d, –]+) \|.*\| (.+) \|$", MANUAL.read_text(), re.M):
        for span in codes.split(", "):
            first, _, last = span.partition("–")
            yield from ((code, reported) for code in range(int(first), int(last or first) + 1))


def test_the_manual_lists_each_code_once_and_as_it_is_reported():
    def reported(code):
        need = xids.look_up(code).need
        if need is Need.REPAIR:
            return "fatal"
        if need is Need.RECOVERY_ACTION:
            return "by the recovery action"
        if need is Need.NOTHING and code != xids.PROGRAM_STOPPED:
            return "not at all"
        return "with the run's failure" if code in xids.IGNORED_XIDS else "warning"

    assert sorted(manual_rows()) == [(code, reported(code)) for code in KNOWN]


def test_every_explanation_says_whether_the_hardware_is_to_blame():
    assert [code for code in [*KNOWN, 9999] if "hardware" not in xids.explain(code)] == []
