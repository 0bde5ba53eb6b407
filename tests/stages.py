"""For the tests inside an environment: a stage in this process, without the host."""

import io
import os
from pathlib import Path

import pytest

from runner.contract.messages import MountedAsset, Request
from runner.contract.samples import write_samples
from runner.digests import digest_json
from tasks.stage import Stage


@pytest.fixture(scope="session")
def stand_ins():
    return Path(os.environ["STAND_INS"])


@pytest.fixture
def make_stage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = []

    def make(assets=None, settings=None, **samples):
        folder = tmp_path / "output" / str(len(made))
        folder.mkdir(parents=True)
        mounted = {}
        for name, path in (assets or {}).items():
            place = path
            if path.is_file():
                (place := folder / "assets" / name).mkdir(parents=True)
                (place / path.name).symlink_to(path)
            mounted[name] = MountedAsset(folder=str(place), digest=digest_json(str(path)))
        for role, listed in samples.items():
            write_samples(folder / f"{role}.jsonl", listed)
        lists = {role: str(folder / f"{role}.jsonl") for role in samples}
        request = Request(entry="test", settings=settings or {}, assets=mounted, samples=lists)
        made.append(Stage(request, folder, io.StringIO(), {}))
        return made[-1]

    return make
