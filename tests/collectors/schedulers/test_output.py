"""The clients against saved and constructed answers, for what the real clusters cannot show."""

import random
import re
from contextlib import suppress
from pathlib import Path

import pytest

from collectors.schedulers.base import CommandResult, SchedulerError
from collectors.schedulers.commands import local_command, with_site
from collectors.schedulers.gridengine import GridEngine
from collectors.schedulers.slurm import Slurm
from collectors.schedulers.slurm_avoid import Spares
from collectors.schedulers.slurm_commands import SlurmCommands
from collectors.schedulers.slurm_job import find_job
from collectors.schedulers.slurm_nodes import list_nodes
from tests.support.processes import install_script

SAMPLES = Path(__file__).parent / "samples"
SCONTROL = (SAMPLES / "scontrol-show-job.txt").read_text()
SQUEUE = [
    "32;32;alice;RUNNING;1798166390;NONE;UNLIMITED;gpu1;gpu1;/tmp/jobs;direct-%j.out;%N.err;direct",
    "33;33;alice;RUNNING;1798166391;1798166691;5:00;gpu[1-2];gpu1;/tmp/jobs;;;two-node",
    "39;34_2;bob;RUNNING;1798166391;NONE;UNLIMITED;gpu2;gpu2;/tmp/jobs;slurm-39.out;;array",
    "34;34_[3-5%2];bob;PENDING;1798169999;N/A;UNLIMITED;;n/a;/tmp/jobs;;;array",
]
SINFO = ["gpu1;mixed;gpu:a100:4(S:0-1);none", "gpu2;mixed;gpu:a100:4;none"]
QCONF = (
    "#name shortcut type relop requestable consumable default urgency\ngpu g INT <= YES {} 0 0\n"
)
QACCT = """==============================================================
owner        alice
jobnumber    3
taskid       undefined
failed       {}
exit_status  {}
"""


class Answers:
    """A `RunCommand` that answers from a table, in which a list is the rows of a Slurm table."""

    def __init__(self, damage=str, **table):
        self.table, self.damage, self.asked = table, damage, []

    async def __call__(self, argv, env, timeout):
        name = "details" if "-j" in argv[2:3] else None
        name = name or next(word for word in argv if word not in ("env", "-u") and word.islower())
        self.asked.append(name)
        answer = self.table.get(name)
        if answer is None:
            return CommandResult(1, "", "no answer")
        if isinstance(answer, list):
            mark = re.search(r"\|\w+\|", argv[-1])[0]
            heading = ";".join(re.findall(r"(\w+):", argv[-1]))
            answer = "".join(f"{row};end\n".replace(";", mark) for row in [heading, *answer])
        return CommandResult(0, self.damage(answer), "")


def slurm_answers(**changes):
    return Answers(**{"squeue": SQUEUE, "sinfo": SINFO, "scontrol": SCONTROL} | changes)


def instance(host, slots=0, state="", gpus="1", offers=True, number=3):
    job = f"""<job_list state="running"><JB_job_number>{number}</JB_job_number>
        <JB_name>a&amp;b%lt;c</JB_name><JB_owner>alice</JB_owner><state>r</state>
        <JAT_start_time>2026-12-25T02:42:05</JAT_start_time><slots>{slots}</slots>
        <hard_request name="gpu">{gpus}</hard_request></job_list>"""
    resource = '<resource name="gpu" type="hc">2</resource>' if offers else ""
    return f"""<Queue-List><name>gpu.q@{host}</name><state>{state}</state>{resource}
        <resource name="h_rt" type="qf">1:02:00:00</resource>{job if slots else ""}</Queue-List>"""


def listing(*instances):
    queues = "".join(instances)
    return f"<?xml version='1.0'?><job_info><queue_info>{queues}</queue_info><job_info/></job_info>"


def grid_answers(*instances, per="YES", **changes):
    table = {"qconf": QCONF.format(per), "details": (SAMPLES / "qstat-j.xml").read_text()}
    return Answers(**table | {"qstat": listing(*instances)} | changes)


async def test_slurm_jobs_after_a_login_scripts_greeting():
    direct, pair, task, waiting = (await Slurm(slurm_answers(damage="Hi!\n".__add__)).queue()).jobs
    assert direct.logs == ["/tmp/jobs/direct-32.out", "/tmp/jobs/gpu1.err"]
    assert (direct.gpus, pair.gpus) == ({"gpu1": 2}, {"gpu1": 1, "gpu2": 1})
    assert (direct.ends_by, pair.ends_by) == (None, 1798166691)
    assert (task.id, task.aliases, task.logs) == ("34_2", ["39"], ["/tmp/jobs/slurm-34_2.out"])
    assert (waiting.id, waiting.started) == ("34_[3-5]", None)


@pytest.mark.parametrize(
    ("gres", "count", "shares"),
    [
        ("GRES=gpu:2(IDX:0,3)", 2, False),
        ("GRES=gres/gpu:3090:3(IDX:0-2)", 3, False),
        ("GRES=gpu:a100:1(IDX:0),gpu:1g.5gb:2(IDX:4,6),nic:5", 3, False),
        ("GRES_IDX=gpu(IDX:0-1,3)", 3, False),
        ("GRES=gpu(CNT:2)", 2, False),
        ("GRES=shard:a100:2(0/4,2/4)", 0, True),
        ("GRES=mps:50(IDX:0)", 0, True),
    ],
)
async def test_spellings_of_a_grant(gres, count, shares):
    answers = slurm_answers(scontrol=SCONTROL.replace("0 GRES=gpu:a100:2(IDX:0-1)", f"0 {gres}"))
    job = await Slurm(answers).job("32")
    assert (job.gpus, job.shares_gpus) == ({"gpu1": count}, shares)


async def test_a_grant_is_unknown_where_slurm_counts_no_gpus_or_does_not_say():
    bare = re.sub(r"GRES=.*", "GRES=", SCONTROL)
    uncounted = slurm_answers(scontrol=bare, sinfo=["gpu1;mixed;(null);none", SINFO[1]])
    for answers, gpus in [(uncounted, 0), (slurm_answers(scontrol=None, sinfo=None), None)]:
        assert (await Slurm(answers).queue()).jobs[1].gpus == {"gpu1": None, "gpu2": gpus}


@pytest.mark.parametrize(
    ("word", "state"),
    [("COMPLETING", "running"), ("NEW", "running"), ("OUT_OF_MEMORY", "host_oom")],
)
async def test_only_a_final_state_ends_a_job(word, state):
    job = await Slurm(slurm_answers(squeue=[SQUEUE[1].replace("RUNNING", word)])).job("33")
    assert (job.state, job.ends_by) == (state, None)


@pytest.mark.parametrize(
    ("state", "reason", "expected"),
    [
        ("idle*", "none", None),
        ("down*", "Not responding", None),
        ("draining", "kernel update", None),
        ("drained*", "bad fan", "drained: bad fan"),
        ("down*", "new disk", "down: new disk"),
        ("idle~", "none", "powered down"),
    ],
)
async def test_only_an_intended_absence_is_out_of_service(state, reason, expected):
    answers = slurm_answers(sinfo=[f"gpu1.example.org;{state};gpu:4;{reason}"])
    assert (await Slurm(answers).queue()).nodes == {"gpu1": expected}


async def test_thousands_of_jobs_without_details_cost_a_bounded_number_of_queries():
    answers = slurm_answers(squeue=[f"{n};{n}{SQUEUE[0][5:]}" for n in range(100, 3100)])
    assert len((await Slurm(answers).queue()).jobs) == 3000
    assert answers.asked.count("scontrol") == 11


@pytest.mark.parametrize(
    ("per", "instances", "gpus"),
    [
        ("YES", [instance("a.example.org", 3), instance("b", 1)], {"a": 3, "b": 1}),
        ("JOB", [instance("a", 3)], {"a": 1}),
        ("JOB", [instance("a", 3), instance("b", 1)], {"a": None, "b": None}),
        ("HOST", [instance("a", 3, gpus="2(A100)"), instance("b", 1)], {"a": 2, "b": 2}),
        ("NO", [instance("a", 3)], {"a": None}),
        ("YES", [instance("a", 1, gpus="0", offers=False)], {"a": None}),
    ],
)
async def test_grid_engine_grants(per, instances, gpus):
    (job,) = (await GridEngine(grid_answers(*instances, per=per), "g").queue()).jobs
    assert (job.gpus, job.name, job.logs) == (gpus, "a&b<c", ["/tmp/jobs/logs-3.out"])
    assert (job.started, job.ends_by) == (1798166525, 1798166525 + 26 * 3600)


async def test_an_unreachable_or_busy_host_is_in_service():
    hosts = instance("a", state="au"), instance("b", state="adu"), instance("c", 1, state="d")
    queue = await GridEngine(grid_answers(*hosts), "gpu").queue()
    assert queue.nodes == {"a": None, "b": "disabled", "c": None}


@pytest.mark.parametrize(
    ("record", "state"),
    [
        (None, "ended"),
        (QACCT.format("25 : rescheduling", 99), "ended"),
        (QACCT.format(0, 0).replace("alice", "bob"), "ended"),
        (QACCT.format("25 : rescheduling", 99) + QACCT.format(0, 1), "failed"),
    ],
)
async def test_accounting_is_awaited_for_three_polls(record, state):
    answers = grid_answers(instance("a", 1))
    scheduler = GridEngine(answers, "gpu")
    await scheduler.queue()
    answers.table["qstat"] = listing(instance("a"))
    states = [(await scheduler.queue()).jobs[0].state for _ in range(2)]
    answers.table["qacct"] = record
    states += [(await scheduler.queue()).jobs[0].state for _ in range(2)]
    assert states == ["running", "running", state, state]
    assert answers.asked.count("qacct") == 3


@pytest.mark.parametrize("text", ["", "Welcome\n", "<?xml version='1.0'?><job_info/>"])
async def test_no_answer_is_not_an_empty_queue(text):
    for scheduler in Slurm(Answers(squeue=text)), GridEngine(grid_answers(qstat=text), "gpu"):
        with pytest.raises(SchedulerError, match="cannot be read"):
            await scheduler.queue()


@pytest.mark.parametrize("job_id", ["", "--all", "1,2", "1 2", "1\n", "train", "١", "*"])
async def test_a_bad_id_reaches_no_command(job_id):
    answers = Answers()
    for scheduler in Slurm(answers), GridEngine(answers, "gpu"):
        with pytest.raises(SchedulerError, match="job id"):
            await scheduler.end(job_id, "alice")
    assert answers.asked == []


async def test_damaged_output_raises_nothing_but_scheduler_error():
    chance = random.Random(1)
    junk = ["", "-1", "9" * 30, "9" * 5000, "²", "\n", "[", "[1-99999999]", "%9", "\\", "<", "nan"]

    def damage(text):
        words = re.split(r"(\w+)", text)
        for _ in range(chance.choice([0, 1, 1, 4])):
            words[chance.randrange(len(words))] = chance.choice(junk)
        return "".join(words)[: chance.randrange(len(text)) if chance.random() < 0.05 else None]

    answered = 0
    for _ in range(400):
        grid = grid_answers(instance("a", 2), damage=damage, qacct=QACCT.format(0, 0))
        for scheduler, job in (
            (Slurm(slurm_answers(damage=damage)), "33"),
            (GridEngine(grid, "g"), "3"),
        ):
            with suppress(SchedulerError):
                await scheduler.queue()
                await scheduler.job(job)
                answered += 1
    assert 50 < answered < 750


@pytest.mark.parametrize(
    ("state", "closed"),
    [
        ("mixed", None),
        ("completing", None),
        ("planned", None),
        ("mixed-", None),
        ("draining", "draining"),
        ("failing", "failing"),
        ("reserved", "reserved"),
        ("blocked", "blocked"),
        ("idle*", "not responding"),
        ("down*", "down"),
        ("mixed$", "in maintenance"),
    ],
)
async def test_a_node_that_takes_no_jobs_may_still_be_in_service(state, closed):
    queue = await Slurm(slurm_answers(sinfo=[f"gpu1;{state};gpu:4;Not responding"])).queue()
    assert (queue.nodes, queue.closed_nodes.get("gpu1")) == ({"gpu1": None}, closed)


async def test_a_grid_engine_host_is_closed_once_all_its_queues_are():
    states = [("a", "au"), ("b", "d"), ("b", ""), ("c", "a"), ("d", "E"), ("d", "d")]
    hosts = (instance(host, state=state) for host, state in states)
    queue = await GridEngine(grid_answers(*hosts), "gpu").queue()
    assert queue.closed_nodes == {"a": "unreachable", "d": "in error"}


async def test_an_expedited_job_is_pending_and_its_restarts_are_counted():
    row = SQUEUE[0].replace("RUNNING", "EXPEDITING") + ";2"
    job = await Slurm(slurm_answers(squeue=[row])).job("32")
    assert (job.state, job.started, job.restarts) == ("pending", None, 2)


async def test_grid_engine_restarts_are_counted_from_poll_to_poll():
    answers = grid_answers()
    scheduler, counts = GridEngine(answers, "gpu"), []
    for state, minute in [("r", 42), ("Rq", 42), ("Rr", 43), ("Rr", 43), ("Rr", 44), ("Rq", 44)]:
        entry = instance("a", 1).replace(">r<", f">{state}<").replace(":42:", f":{minute}:")
        answers.table["qstat"] = listing(entry)
        counts += [job.restarts for job in (await scheduler.queue()).jobs]
    assert counts == [0, 1, 1, 1, 2, 3]


@pytest.mark.parametrize("pattern", ["direct-%j-%r.out", "%S.out"])
async def test_a_log_name_with_an_unknown_letter_is_taken_from_scontrol(pattern):
    row = SQUEUE[0].replace("direct-%j.out", pattern)
    job = await Slurm(slurm_answers(squeue=[row])).job("32")
    assert job.logs == ["/tmp/jobs/direct-32.out", "/tmp/jobs/gpu1.err"]


@pytest.mark.parametrize(
    ("end", "restarts", "state"),
    [("NONE", 1, "pending"), ("9999999999", 1, "pending"), ("1700000003", 1, "running")],
)
async def test_a_requeued_job_waits_even_while_it_is_completing(end, restarts, state):
    row = f"32;32;alice;COMPLETING;1700000000;{end};5:00;gpu1;gpu1;/tmp/jobs;;;direct;{restarts}"
    (job,) = (await Slurm(slurm_answers(squeue=[row])).queue()).jobs
    assert job.state == state


@pytest.mark.parametrize(
    ("command", "variable"),
    [
        ("squeue", "SQUEUE_SIB"),
        ("scontrol", "SCONTROL_SIB"),
        *((each, "SLURM_CLUSTERS") for each in ("squeue", "scontrol", "sinfo")),
    ],
)
async def test_variables_that_point_at_other_clusters_are_unset(tmp_path, command, variable):
    answers, passed_on = slurm_answers(), []
    install_script(tmp_path, command, "env")
    run = with_site(local_command, str(tmp_path), {variable: "other", "SLURM_CONF": "kept"})

    async def record(argv, env, timeout):
        if command in argv:
            passed_on.append((await run(argv, env, timeout)).output)
        return await answers(argv, env, timeout)

    await Slurm(record).queue()
    assert passed_on
    assert all("SLURM_CONF=kept" in each and f"{variable}=" not in each for each in passed_on)


async def test_a_job_that_has_just_been_rescheduled_can_be_looked_up():
    message = """<messages><element><SME_message_list><element><MES_job_number_list>
        <job ids><ULNG_value>3</ULNG_value></job ids>
        </MES_job_number_list></element></SME_message_list></element></messages>"""
    end = "</detailed_job_info>"
    details = (SAMPLES / "qstat-j.xml").read_text().replace(end, message + end)
    answers = grid_answers(instance("gpu1", slots=1), details=details)
    assert (await GridEngine(answers, "gpu").job("3")).logs


@pytest.mark.parametrize(
    ("spare", "avoidable"),
    [
        ("gpu;idle;none;root;16;4096;gpu:a100:8(S:0-1);ib", ["gpu1"]),
        ("gpu;idle;none;root;16;4096;gpu:a100:2;ib", []),
        ("gpu;idle;none;root;16;4096;gpu:v100:4;ib", []),
        ("gpu;idle;none;root;16;2048;gpu:a100:4;ib", []),
        ("gpu;idle;none;root;16;4096;gpu:a100:4;(null)", []),
        ("debug;idle;none;root;16;4096;gpu:a100:4;ib", []),
    ],
)
async def test_only_a_node_that_is_as_well_equipped_is_a_spare(spare, avoidable):
    answers = slurm_answers(
        squeue=[f"{SQUEUE[0]};0;None;1;0;1;1;(null);gpu;;ib;(null)"],
        sinfo=["gpu1;gpu;mixed;none;root;16;4096;gpu:a100:4;ib", f"gpu2;{spare}"],
    )
    slurm = SlurmCommands(answers, 1)
    spares = Spares(await find_job(slurm, "32"), "gpu1", "", await list_nodes(slurm))
    assert spares.avoidable() == spares.choose(["gpu1"]) == avoidable
