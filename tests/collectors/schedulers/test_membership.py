"""Reading a process's job from its cgroup or from an ancestor's title."""

import pytest

from collectors.schedulers.membership import job_in_cgroup, job_in_title


@pytest.mark.parametrize(
    ("text", "job"),
    [
        ("5:devices:/slurm/uid_1001/job_32/step_batch\n1:name=systemd:/system.slice\n", "32"),
        ("3:cpuset:/slurm_gpu1/uid_1001/job_32\n", "32"),
        ("0::/system.slice/slurmstepd.scope/job_33/step_0/user/task_1\n", "33"),
        ("0::/system.slice/gpu1_slurmstepd.scope/job_7/step_extern/user/task_special", "7"),
        ("0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/user/task_0\n", None),
        ("0::/user.slice/slurm-tools/app/job_5/step_1\n", None),
        ("0::/system.slice/slurmd.service\n", None),
    ],
)
def test_job_in_cgroup(text, job):
    assert job_in_cgroup(text) == job


@pytest.mark.parametrize(
    ("title", "job"),
    [
        ("slurmstepd: [32.batch]", "32"),
        ("slurmstepd: [36.0+1]", "36"),
        ("slurmstepd: [9.extern stepmgr]", "9"),
        ("/usr/sbin/slurmstepd infinity", None),
        ("grep slurmstepd: [32.batch]", None),
    ],
)
def test_job_in_title(title, job):
    assert job_in_title(title) == job
