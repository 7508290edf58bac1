"""Time a steady-state checkpoint scan on made-up folders."""

import statistics
import tempfile
import time
import zipfile
from pathlib import Path

from collectors.checkpoints.scan import CheckpointScanner


def output_folder(folder: Path, saves: int) -> None:
    for step in range(saves):
        save = folder / f"checkpoint-{step * 500}"
        save.mkdir(parents=True)
        for name in ("pytorch_model.bin", "training_args.bin", "optimizer.pt", "scheduler.pt"):
            zipfile.ZipFile(save / name, "w").writestr("a", "b")
        for name in ("config.json", "generation_config.json", "trainer_state.json"):
            (save / name).write_text('{"global_step": 1}')


def project(folder: Path) -> None:
    output_folder(folder / "outputs/run", 5)
    names = [f"graphs/mol_{n}.pt" for n in range(10_000)]
    names += [f"src/p{n % 20}/m{n % 500}/f{n}.py" for n in range(10_000)]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


for title, make in {
    "5 checkpoints": lambda folder: output_folder(folder, 5),
    "200 checkpoints": lambda folder: output_folder(folder, 200),
    "20,000-file project": project,
}.items():
    with tempfile.TemporaryDirectory() as root:
        make(Path(root))
        scanner, costs_ms = CheckpointScanner(), []
        for _ in range(30):
            started = time.process_time()
            found = scanner.scan([Path(root)])
            costs_ms.append((time.process_time() - started) * 1000)
            time.sleep(0.3)
        steady_ms = statistics.median(costs_ms[-10:])
        complete = sum(each.complete for each in found)
        print(f"{title}: first {costs_ms[0]:.0f} ms, then {steady_ms:.1f} ms; {complete} complete")
