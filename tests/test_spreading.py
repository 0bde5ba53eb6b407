"""--gpus, --shards and the Slurm options. `nvidia-smi` and `sinfo` are stand-ins that list made-up machines."""

import json
import os
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.contract.errors import RunnerError
from runner.contract.messages import Request
from runner.execution.sbatch import minutes_of, needs_of
from runner.options import Setup, Spreading, take
from runner.session import Session
from runner.store import Store
from tests.command import rows_of
from tests.pictures import picture_folder

STAGE = """
import os, time
def run(stage):
    began = time.time()
    time.sleep(0.6)
    return {"gpu": os.environ["CUDA_VISIBLE_DEVICES"], "span": [began, time.time()]}
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def install(name, lines):
        (tmp_path / name).write_text("#!/bin/sh\ncat <<'END'\n" + "\n".join(lines) + "\nEND\n")
        (tmp_path / name).chmod(0o755)

    return install


@pytest.fixture
def gpus(program, monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("runner.backends.turns.MEETING_PLACE", tmp_path)
    ids = [f"GPU-{uuid.uuid4()}" for _ in range(3)]
    program(
        "nvidia-smi", [f"{kind}, {id}, 81920, 580.1" for kind, id in zip(("Big", "Big", "Small"), ids, strict=True)]
    )
    return ids


def spread(folder, **options):
    folder.mkdir()
    (folder / "timed.py").write_text(STAGE)
    with closing(Store()) as store:
        setup = take(Setup, options | {"python": sys.executable})
        session = Session(store, setup, spreading=take(Spreading, options))
        requests = {shard: {shard: Request(entry="timed")} for shard in session.shards(100)}
        answers = session.execute(
            session.environment("scorer"), folder, {}, requests, {"timed.py": folder / "timed.py"}
        )
    return [answer.result.outputs for answer in answers.values()]


def overlap(first, second):
    return max(first["span"][0], second["span"][0]) < min(first["span"][1], second["span"][1])


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0]), ({"gpus": "1, 0"}, [1, 0]), ({"gpus": 2}, [2]), ({"shards": 3}, [0, 1, 0])],
)
def test_each_shard_sees_one_gpu(home, gpus, tmp_path, options, expected):
    assert [seen["gpu"] for seen in spread(tmp_path / "out", **options)] == [gpus[index] for index in expected]


def test_all_means_the_visible_ones(home, gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNNER_SLURM_PARTITION", "only for --executor slurm")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert [seen["gpu"] for seen in spread(tmp_path / "out", gpus="ALL")] == [gpus[1], gpus[0]]


def test_jobs_that_want_the_same_gpus_take_turns(home, gpus, tmp_path):
    with ThreadPoolExecutor() as pool:
        jobs = pool.map(lambda order: spread(tmp_path / order, gpus=order), ["0,1", "1,0", "0"])
        pairs = list(combinations([seen for job in jobs for seen in job], 2))
    assert not any(overlap(*pair) for pair in pairs if pair[0]["gpu"] == pair[1]["gpu"])
    assert any(overlap(*pair) for pair in pairs)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpus": "all"}, "several kinds"),
        ({"gpus": "3"}, "shows 3 NVIDIA GPUs"),
        ({"gpus": "0,0"}, "not understood"),
        ({"gpus": "0-1"}, "not understood"),
        ({"gpus": "0", "device": "cpu"}, "both choose"),
        ({"slurm_partition": "gpu"}, "Pass --executor slurm"),
        ({"gpus": "0", "executor": "slurm"}, "Slurm chooses"),
        ({"executor": "slurm", "backend": "docker"}, "through Docker"),
        ({"executor": "slurm", "slurm_time": "2h"}, "not a time limit"),
        ({"executor": "slurm", "slurm_account": "a\nrm x"}, "not an option"),
        ({"executor": "slurm", "slurm_option": "output=x"}, "sets sbatch's --output itself"),
    ],
)
def test_refusals(home, gpus, tmp_path, options, cause):
    with pytest.raises(RunnerError, match=cause):
        spread(tmp_path / "out", **options)


@given(st.integers(0, 9), st.integers(0, 99), st.integers(1, 59), st.integers(0, 59))
def test_each_of_sbatchs_time_spellings(days, hours, minutes, seconds):
    rounded = minutes + bool(seconds)
    assert minutes_of(f"{minutes}") == minutes
    assert minutes_of(f"{minutes}:{seconds:02d}") == rounded
    assert minutes_of(f"{hours}:{minutes}:{seconds}") == 60 * hours + rounded
    assert minutes_of(f"{days + 1}-{hours}") == 1440 * (days + 1) + 60 * hours
    assert minutes_of(f"{days}-{hours}:{minutes}") == 1440 * days + 60 * hours + minutes
    assert minutes_of(f"{days}-{hours}:{minutes}:{seconds}") == 1440 * days + 60 * hours + rounded


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"cpus-per-task": "4", "mem": "8000M"}),
        ({"slurm_partition": "gpu"}, {"partition": "gpu", "gres": "gpu:1", "cpus-per-task": "8", "mem": "32768M"}),
        (
            {"slurm_partition": "gpu", "slurm_option": ["--gpus=h100:1", "mem_per_gpu=9G", "cpus-per-gpu=2"]},
            {"partition": "gpu", "gpus": "h100:1", "mem-per-gpu": "9G", "cpus-per-gpu": "2"},
        ),
        ({"memory": "1GiB", "slurm_option": "exclusive"}, {"exclusive": True, "cpus-per-task": "4", "mem": "1024M"}),
    ],
)
def test_a_job_asks_for_what_fits_its_partition(program, options, expected):
    program("sinfo", ["small* 4 8000 (null)", "gpu 2 100 (null)", "gpu 64 512000 gpu:h100:8(S:0-1)"])
    assert needs_of(take(Setup, dict(options)), take(Spreading, dict(options))).options == expected


@pytest.mark.slow
def test_real_networks_in_shards_give_the_bytes_of_one_process(cli):
    demo = ["run", "--task=demo", "--samples=5", "--steps=2", "--reference-steps=3", "--batch-size=2", "--no-cache"]
    results = [cli.json(*demo, "--backend=local", "--device=cpu", f"--shards={n}", f"--output={n}") for n in (1, 2)]
    assert [stage["shards"] for stage in results[1]["provenance"]["stages"].values()] == [2, 2]
    assert results[0] | {"provenance": None} == results[1] | {"provenance": None}
    assert rows_of(cli.folder / "1") == rows_of(cli.folder / "2")
    gathering = json.loads((cli.folder / "2/stages/score/result.json").read_text())
    assert gathering["cache_used"]


@pytest.mark.slow
def test_the_guards_limits_hold_for_all_shards_together(cli, tmp_path):
    picture_folder(tmp_path / "real", range(4))
    (tmp_path / "p.csv").write_text("id,prompt\n000,a\n001,b\n002,c\n003,d\n")
    (tmp_path / "model.py").write_text(
        "import numpy\ndef generate(samples):\n"
        "    return [numpy.random.rand(32, 32, 3) * (numpy.nan if s.prompt in 'bc' else 1) for s in samples]"
    )
    command = ["run", "--task=sana", "--model=model.py", "--prompts=p.csv", "--reference=real", "--metrics=ssim"]
    refusal = cli(*command, "--backend=local", "--batch-size=1", "--shards=2", "--max-nonfinite=1", expect=3).stderr
    assert "001 (non-finite pixels), 002" in refusal
