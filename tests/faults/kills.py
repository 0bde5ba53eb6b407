"""SIGKILL at seeded random points in each stage: `python -m tests.faults.kills 200`."""

import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import count, pairwise, product
from pathlib import Path

import docker
import psutil

from tests.faults.scenario import Scenario, wait_for, write_inputs

# Each phase begins when such a file is written.
PHASES = {
    "planning": "home/locks",
    "preparing": "home/scores/prepare-*/request.json",
    "rehearsing": "run/stages/rehearse/request.json",
    "generating": "run/stages/generate/calls.txt",
    "loading scorers": "run/stages/score/generated.jsonl",
    "extracting": "run/stages/score/new-cache/*/*.journal",
    "finishing": "run/stages/score/result.json",
}


def has_begun(scenario, phase):
    return lambda: any(scenario.cli.folder.glob(PHASES[phase]))


def run_unbroken(scenario):
    """Its outcome, and how long each phase lasts."""
    process, moments = scenario.start(), []
    for phase in PHASES:
        assert wait_for(has_begun(scenario, phase), process), process.communicate()
        moments.append(time.monotonic())
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    lengths = [end - start for start, end in pairwise([*moments, time.monotonic()])]
    return scenario.outcome(), dict(zip(PHASES, lengths, strict=True))


def kill_in_each_phase(scenario, lengths, chance):
    """One kill a phase, each followed by the same command. Yields the phase and victim of those that hit."""
    for phase in PHASES:
        process = scenario.start()
        wait_for(has_begun(scenario, phase), process)
        time.sleep(chance.uniform(0, 0.9 * lengths[phase]))
        wants_worker = chance.random() < 0.5
        workers = [w for w in scenario.workers() if "tasks.worker" in _command(w)] if wants_worker else []
        with suppress(psutil.NoSuchProcess):
            (chance.choice(workers) if workers else process).kill()
        errors = process.communicate()[1]
        assert process.returncode in (0, 4, -9) and "Traceback" not in errors, errors
        if process.returncode == 0:
            return
        yield phase, "worker" if workers else "host"
        wait_for(lambda: not scenario.workers())


def _command(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def break_and_finish(scenario, unbroken, lengths, seed, shards, engine):
    hits = list(kill_in_each_phase(scenario, lengths, random.Random(seed)))
    scenario.run()
    # A late kill may fall into the phase after its own.
    scenario.check(unbroken, shards * sum(phase in ("rehearsing", "generating") for phase, _ in hits), engine)
    return hits


def main(wanted):
    engine, tally = docker.from_env(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        inputs, kinds = write_inputs(Path(folder, "inputs")), list(product(("local", "docker"), (1, 2)))

        def scenario_of(name, backend, shards):
            return Scenario(inputs, Path(folder, str(name)), backend, f"--shards={shards}")

        unbroken = {kind: run_unbroken(scenario_of(kind, *kind)) for kind in kinds}
        for seed in count():
            if tally.total() >= wanted:
                break
            backend, shards = kinds[seed % len(kinds)]
            scenario = scenario_of(seed, backend, shards)
            outcome, lengths = unbroken[backend, 1][0], unbroken[backend, shards][1]
            tally.update(break_and_finish(scenario, outcome, lengths, seed, shards, engine))
            print(f"Seed {seed}, {backend}, {shards} shards: right. {tally.total()} kills so far.", flush=True)
            shutil.rmtree(scenario.cli.folder)
    for phase in PHASES:
        print(f"{phase}: {tally[phase, 'host']} of the host, {tally[phase, 'worker']} of a worker")


if __name__ == "__main__":
    main(int(sys.argv[1]))
