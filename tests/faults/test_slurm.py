"""`--executor slurm`, on a real Slurm of one node."""

import os
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from runner.contract.messages import Request
from runner.options import Setup, Spreading, take
from runner.session import Session
from runner.store import Store
from tests.command import ROOT
from tests.faults.scenario import wait_for
from tests.faults.services import slurm_cluster
from tests.faults.test_faults import stuck_half_way

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(root):
    if not shutil.which("slurmctld") and not os.environ.get("CI"):
        pytest.skip("Slurm is not installed")
    with slurm_cluster() as variables:
        yield variables


@pytest.fixture
def slurm(cluster):
    return lambda *command: subprocess.check_output(command, env=os.environ | cluster, text=True).strip()


@pytest.fixture
def run(scenario, cluster, slurm):
    options = ["--slurm-partition=other", "--slurm-time=0:30:00", "--slurm-account=lab 7"]
    made = scenario("local", "--executor=slurm", "--shards=2", "--slurm-option=cpus-per-task=1", *options)
    made.cli.variables |= cluster
    yield made
    assert not slurm("squeue", "--noheader")


def stuck_job(run, slurm):
    wait_for(lambda: "046" in run.calls() and len(slurm("squeue", "--noheader", "--format=%i").split()) == 1)
    return slurm("squeue", "--noheader", "--format=%i")


def test_a_requeued_job_resumes_and_the_result_is_that_of_one_process(run, slurm, unbroken):
    with stuck_half_way(run) as process:
        job = stuck_job(run, slurm)
        assert slurm("squeue", "--noheader", "--format=%P|%l|%a|%C") == "other|30:00|lab 7|1"
        slurm("scontrol", "requeue", job)
        assert wait_for(lambda: run.calls().count("024") == 2, process), process.communicate()
        # As at the time limit, where the job asks to be requeued itself.
        slurm("scancel", "--signal=USR2", job)
        assert wait_for(lambda: run.calls().count("024") == 3, process), process.communicate()
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert f"Slurm job {job}: PENDING" in errors and re.search(r"Generating: .* \d+/48", errors)
    assert len(run.calls()) == 24 + 2
    run.check(unbroken, 2)


def test_a_job_that_fails_or_is_cancelled_names_its_log_and_a_killed_submitters_jobs_are_replaced(run, slurm, unbroken):
    with stuck_half_way(run) as process:
        job = stuck_job(run, slurm)
        slurm("scancel", job)
        errors = process.communicate()[1]
        assert process.returncode == 4
        assert "CANCELLED" in Path(re.search(rf"The log of Slurm job {job} is (\S+)\.", errors)[1]).read_text()
        for attempt, stop in enumerate((subprocess.Popen.terminate, subprocess.Popen.kill), 2):
            process = run.start()
            assert wait_for(lambda seen=attempt: run.calls().count("024") == seen, process), process.communicate()
            stop(process)
            process.communicate()
            assert bool(slurm("squeue", "--noheader")) == (stop is subprocess.Popen.kill)
        process = run.start()
        assert wait_for(lambda: run.calls().count("024") == 4, process), process.communicate()
        assert len([w for w in run.workers() if "output/shard-1/request.json" in w.cmdline()]) == 1
    assert process.wait() == 0, process.communicate()
    run.check(unbroken, 3)


def test_jobs_run_their_stages_under_apptainer(cluster, apptainer, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", cluster["SLURM_CONF"])
    spreading = Spreading(executor="slurm", shards=2, slurm_option=["cpus-per-task=1"])
    with closing(Store()) as store:
        session = Session(store, take(Setup, {"backend": "apptainer"}), spreading=spreading)
        session.provide([], [environment := session.environment("geo")])
        requests = {shard: {shard: Request(entry="probe", settings={"text": shard})} for shard in session.shards(2)}
        answers = session.execute(environment, tmp_path, {}, requests, {"probe.py": ROOT / "tests/probe.py"})
    for shard in ("shard-1", "shard-2"):
        seen = answers[shard].result.outputs
        assert seen["requests"] == [shard] and "APPTAINER_CONTAINER" in seen["variables"]


@pytest.mark.parametrize(
    ("option", "code", "cause"),
    [
        ("--slurm-partition=nonesuch", 2, "from: main, other"),
        ("--slurm-option=constraint=nonesuch", 4, "Invalid feature"),
        ("--device=cuda", 4, "Invalid generic resource"),
    ],
)
def test_what_slurm_refuses_is_said(run, option, code, cause):
    assert cause in run.run(option, expect=code).stderr
