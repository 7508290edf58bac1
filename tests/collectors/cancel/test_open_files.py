import psutil

from collectors.cancel.open_files import files_being_written
from collectors.host.processes import read_process
from tests.support.processes import until


async def test_logs_and_files_open_for_reading_are_left_out(children, tmp_path):
    (tmp_path / "old.pt").touch()
    script = "exec sleep 600 >job.o123 2>stderr 3>train.log 4<old.pt 5>new.pt"
    process = children.start(script, cwd=tmp_path)
    await until(lambda: psutil.Process(process.pid).name() == "sleep")
    assert files_being_written([read_process(process.pid).id]) == {tmp_path / "new.pt"}
