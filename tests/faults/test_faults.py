"""After each fault, the same command ends as an unbroken run does."""

import random
import signal
import subprocess
import zipfile
from contextlib import contextmanager

import pytest

from tests import inside
from tests.command import values_of
from tests.faults.kills import PHASES, break_and_finish, has_begun
from tests.faults.scenario import BATCH, SAMPLES, Scenario, wait_for
from tests.faults.services import private_engine

pytestmark = pytest.mark.slow


@contextmanager
def stuck_half_way(run, *options):
    """The running command, while its model waits in the batch of sample 24."""
    trap, process = run.trap("hang"), run.start(*options)
    try:
        assert wait_for(lambda: "024" in run.calls(), process), process.communicate()
        yield process
    finally:
        trap.unlink()


@pytest.mark.parametrize(("kind", "shards"), [("local", 1), ("docker", 2)])
def test_sigkill_in_each_phase(scenario, unbroken, timed_run, engine, kind, shards):
    run = scenario(kind, f"--shards={shards}")
    hits = break_and_finish(run, unbroken, timed_run[1], shards, shards, engine)
    assert len(hits) >= 3


def test_sigterm_stops_all_shards_and_another_number_of_them_resumes(scenario, unbroken, engine):
    run = scenario("docker")
    with stuck_half_way(run, "--shards=3") as process:
        assert "Another process is writing" in run.run(expect=2).stderr
        process.send_signal(signal.SIGTERM)
        process.communicate()
        assert (process.returncode, run.containers(engine)) == (130, [])
    run.run("--shards=2")
    run.check(unbroken, 3, engine)


def test_a_container_that_a_killed_host_never_started_is_removed(scenario, unbroken, engine):
    run = scenario("docker")
    engine.containers.create("debian:bookworm-slim", "true", labels={"runner.stage": f"{run.home}/leases/gone"})
    assert run.containers(engine)
    run.run()
    run.check(unbroken, 0, engine)


def test_a_stage_that_hangs_is_stopped_and_shows_where(scenario, unbroken, engine):
    run = scenario("docker")
    with stuck_half_way(run) as process:
        process.terminate()
        process.communicate()
        # On a busy machine, a short limit is reached before the model starts.
        for seconds in (3, 10, 30):
            assert f"no progress for {seconds} seconds" in run.run(f"--stall-timeout={seconds}", expect=4).stderr
            if has_shown := 'model.py", line 10 in generate' in (run.stage / "log.txt").read_text():
                break
    assert has_shown
    assert not run.workers()
    run.run()
    run.check(unbroken, 2)


def test_out_of_memory(scenario, unbroken, engine):
    run = scenario("docker", "--memory=900MB")
    trap = run.trap("hog")
    assert "memory" in run.run(expect=4).stderr
    trap.unlink()
    run.run()
    run.check(unbroken, 1, engine)


def test_the_engine_restarts(inputs, tmp_path, unbroken, engine, root):
    """The model runs in the one image without torch, which is quick to copy to a second engine."""
    run = Scenario(inputs, tmp_path, "docker")
    [geo] = run.cli.json("images", "build", "geo", "--backend=docker")
    block = f'# /// script\n# [tool.runner]\n# image = "{geo["identity"]}"\n# ///\n'
    (tmp_path / "model.py").write_text(block + (inputs / "model.py").read_text())
    [scorer] = run.cli.json("images", "build", "scorer", "--backend=docker")
    run.arguments[2] = "--model=model.py"
    with private_engine() as second:
        second.client.images.load(engine.api.get_image(geo["identity"]))
        # Only so that the plan finds a scorer: no scorer starts on this engine.
        second.client.api.tag(geo["identity"], *scorer["identity"].split(":"))
        with stuck_half_way(run) as process:
            process.terminate()
            process.communicate()
            before, variables = len(run.calls()), run.cli.variables.copy()
            run.cli.variables["DOCKER_HOST"] = second.address
            process = run.start()
            assert wait_for(lambda: "024" in run.calls()[before:], process), process.communicate()
            second.stop()
            errors = process.communicate()[1]
            assert process.returncode == 4 and "Traceback" not in errors, errors
        second.start()
        assert not run.containers(second.client)
        process = run.start()
        assert wait_for((run.output / "stages/score/request.json").exists, process), process.communicate()
        process.communicate()
        assert not run.containers(second.client)
    run.cli.variables = variables
    run.run()
    run.check(unbroken | {"subject": run.outcome()["subject"]}, 2, engine)
    assert run.outcome()["subject"]["images"] == unbroken["subject"]["images"]


def test_the_disk_fills_up_in_each_phase(inputs, tmp_path, unbroken, root):
    """It holds the store and the run."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=50m", "none", tmp_path], check=True)
    try:
        run, refusals = Scenario(inputs, tmp_path, "local"), 0
        for phase in PHASES:
            process = run.start()
            wait_for(has_begun(run, phase), process)
            with pytest.raises(OSError, match="No space"), (tmp_path / "ballast").open("wb", buffering=0) as ballast:
                while True:
                    ballast.write(bytes(1 << 20))
            errors = process.communicate()[1]
            (tmp_path / "ballast").unlink()
            if process.returncode:
                assert process.returncode == 4 and "Traceback" not in errors, errors
                assert any(cause in errors for cause in ("disk is full", "No space left", "is needed for")), errors
                refusals += 1
        assert refusals >= 4
        run.run()
        run.check(unbroken, 2)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_every_computed_file_in_the_store_is_damaged(scenario, inputs, unbroken, tmp_path):
    run, chance = scenario("local"), random.Random(0)
    run.run()
    with zipfile.ZipFile(tmp_path / "images.zip", "w", zipfile.ZIP_BZIP2) as archive:
        for name, content in unbroken["images"].items():
            archive.writestr(name, content)
    score = ["score", "images.zip", "images.zip", "--metrics=ssim", f"--python={inside.python_of('scorer')}"]
    scored = run.cli.json(*score)
    damaged = set()
    for file in sorted(run.home.rglob("*")):
        if file.is_file() and (content := bytearray(file.read_bytes())):
            # Digits change into digits, so that JSON stays JSON.
            digits = [place for place, byte in enumerate(content) if byte in b"2345"]
            if file.name != ".seal":
                content[chance.choice(digits or range(len(content)))] ^= 1
            file.write_bytes(content)
            damaged.add(file.relative_to(run.home).parts[0])
    assert damaged == {"cache", "code", "digests", "prepared", "scores", "sets"}
    run.output.rename(tmp_path / "first")
    run.run()
    run.check(unbroken, 0)
    again = run.cli.json(*score)
    assert (values_of(again), again["protocol_hash"]) == (values_of(scored), scored["protocol_hash"])


def test_two_runs_share_a_store_while_gc_empties_it(inputs, tmp_path, unbroken):
    runs = [Scenario(inputs, tmp_path / name, "local") for name in ("one", "two")]
    runs[1].cli.variables = runs[0].cli.variables
    processes, collections = [run.start() for run in runs], []
    while any(process.poll() is None for process in processes):
        collections.append(runs[0].cli.json("gc", "--max-size=0"))
    assert any(collection["in_use"] for collection in collections)
    for run, process in zip(runs, processes, strict=True):
        assert process.returncode == 0, process.communicate()
        run.check(unbroken, 0)


def test_two_runs_start_at_once_on_one_folder(scenario, unbroken):
    run = scenario("local")
    processes = [run.start() for _ in range(2)]
    errors = [process.communicate()[1] for process in processes]
    assert sorted(process.returncode for process in processes) == [0, 2], errors
    assert "Another process is writing" in "".join(errors)
    run.run()
    run.check(unbroken, 0)
    assert len(run.calls()) == SAMPLES // BATCH


def test_a_host_killed_while_it_writes_the_plan_or_tidies_up(scenario, unbroken):
    """Moments too short for a random kill, so their traces are laid by hand."""
    run = scenario("local")
    run.output.mkdir()
    (run.output / ".0123.partial").write_text('{"sett')
    run.run()
    (run.output / "report.html").unlink()
    (run.output / "images/047.png").write_bytes(unbroken["images"]["000.png"])
    (run.output / ".unwanted.json").write_text('["046.png", "047.png", "../metrics.json"]')
    run.run()
    run.check(unbroken, 0)
