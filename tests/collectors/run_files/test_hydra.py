"""The output folders of runs under real Hydra."""

import sys

import pytest

from tests.support.processes import needs_module
from tests.support.terminals import PUPPET, Collector, Puppet

pytestmark = [needs_module("hydra"), pytest.mark.heavy]
APP = f"""
import hydra
from hydra.core.hydra_config import HydraConfig
@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    open(f"{{config.name}}.folder", "w").write(HydraConfig.get().runtime.output_dir)
    if config.seed != 0:
        exec({PUPPET.replace("sys.argv[-1]", "NAME")!r}, {{"NAME": config.name}})
main()
"""
NO_LOG = "hydra/job_logging=none"
DATED = "'hydra.run.dir=../runs/${now:%Y/%m}/${hydra.job.name}-${seed}'"


@pytest.fixture
async def start(children, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "app.py").write_text(APP)

    async def start(arguments, config="", name="a"):
        (project / "config.yaml").write_text(f"seed: 1\nname: {project}/{name}\n{config}")
        run = Puppet(project, name)
        children.start(f"exec {sys.executable} app.py {arguments}", cwd=project)
        await run.started()
        run.folder = (project / (project / f"{name}.folder").read_text()).resolve()
        return run

    return start


@pytest.mark.parametrize(
    ("arguments", "config"),
    [
        ("", ""),
        ("hydra.run.dir=../elsewhere", ""),
        ("", "hydra: {run: {dir: '../runs/${now:%H}_${seed}'}}"),
        ("-m seed=0,1", ""),
        ("hydra.output_subdir=null '+output_dir=${hydra:run.dir}'", ""),
        ("hydra.job.chdir=true hydra.run.dir=relative", ""),
        (NO_LOG, ""),
        (f"{NO_LOG} {DATED} seed=2", ""),
        (f"{NO_LOG} hydra.run.dir=../elsewhere hydra.output_subdir=null", ""),
        (f"--multirun {NO_LOG} hydra.sweep.dir=../sweep seed=0,1", ""),
    ],
)
async def test_a_checkpoint_in_its_folder_is_found(start, arguments, config):
    run, collector = await start(arguments, config), Collector()
    await collector.follow(run)
    if "chdir" not in arguments:
        assert collector.of(run).view.output_dirs == (run.folder,)
    await run.do(f"open('{run.folder}/step_100.pt', 'w').write('x' * 9999)")
    await collector.poll()
    assert [each.path for each in collector.told(run, "checkpoint")] == [
        f"{run.folder}/step_100.pt"
    ]


async def test_runs_without_logs_are_told_apart_by_their_overrides(start):
    collector = Collector()
    runs = [await start(f"{NO_LOG} {DATED} seed={seed}", name=seed) for seed in "12"]
    await collector.follow(*runs)
    assert [collector.of(run).view.output_dirs for run in runs] == [(run.folder,) for run in runs]


async def test_a_folder_that_two_runs_were_given_is_neithers(start):
    collector = Collector()
    runs = [await start("hydra.run.dir=same", name=name) for name in "ab"]
    await collector.follow(*runs)
    await collector.poll()
    await runs[1].do(f"open('{runs[1].folder}/step_100.pt', 'w').write('x' * 999_999)")
    await collector.poll()
    assert collector.told(runs[0], "checkpoint") == []
