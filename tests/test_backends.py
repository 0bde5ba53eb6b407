"""The conformance suite: every backend passes the first part, both kinds of container the second.

Apptainer's known gaps, each of which has a test for Docker below:
- a memory limit needs cgroups that are delegated to the user, so only its flag is checked;
- --nv shows every GPU's device file, and CUDA_VISIBLE_DEVICES picks the chosen one.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from runner.backends.base import Launch
from runner.backends.environments import Environment
from runner.contract.errors import IntegrityError, ResourceError
from runner.contract.messages import Request
from runner.hardware import Hardware
from runner.options import Setup, take
from runner.session import Session, mounted
from runner.store import Store
from tests.command import ROOT
from tests.ordinary_user import as_ordinary_user

pytestmark = pytest.mark.slow
PROBE = {"probe.py": ROOT / "tests" / "probe.py"}

# Converting an image with torch takes minutes.
ENVIRONMENTS = {"local": "scorer", "docker": "scorer", "apptainer": "geo"}


def available(request):
    if needed := {"docker": "engine", "apptainer": "apptainer"}.get(request.param):
        request.getfixturevalue(needed)
    return request.param


@pytest.fixture(params=list(ENVIRONMENTS))
def backend(request):
    return available(request)


@pytest.fixture(params=["docker", "apptainer"])
def container(request):
    return available(request)


@contextmanager
def probe_worker(backend, folder, **options):
    """A worker whose asset is a snapshot of links, beside a file and an asset that it did not declare."""
    for name in ("blobs/1", "blobs/other", "undeclared/weights.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    (folder / "snapshot").mkdir(exist_ok=True)
    if not (folder / "snapshot/weights.txt").exists():
        (folder / "snapshot/weights.txt").symlink_to("../blobs/1")
    supplied = {"sana": folder / "snapshot", "sd15": folder / "undeclared"}
    with closing(Store()) as store:
        session = Session(store, take(Setup, {"backend": backend, "device": "cpu", "asset": supplied, **options}))
        environment = session.environment(ENVIRONMENTS[backend])
        assets = {"model": session.provide(supplied, [environment])["sana"]}
        with session.worker(environment, folder / "out", assets, PROBE, cache_key=str(folder)) as worker:
            worker.probe = lambda subfolder="", **settings: (
                worker.ask(Request(entry="probe", settings=settings, assets=mounted(assets)), subfolder).outputs
            )
            yield worker


@pytest.fixture
def worker(backend, tmp_path):
    with probe_worker(backend, tmp_path) as opened:
        yield opened


def containers(engine, folder):
    found = engine.api.containers(all=True, filters={"label": "runner.stage"})
    return [container for container in found if str(folder) in json.dumps(container["Mounts"])]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return bool(status.strip()) and "Z" not in status


def mounts_of(process):
    try:
        return (process / "mountinfo").read_text()
    except OSError:
        return ""


def test_one_request(worker, backend, tmp_path):
    seen = worker.probe(text="héllo")
    assert (tmp_path / "out/written.txt").read_text() == "héllo"
    assert seen["assets"] == {"model/weights.txt": "blobs/1"}
    versions = json.loads((tmp_path / "out/result.json").read_text())["versions"]
    assert "rasterio" in versions if ENVIRONMENTS[backend] == "geo" else versions["torch"].startswith("2.14.1")
    eventually(lambda: "chatter" in worker.log_path.read_text())


def test_several_requests_share_one_worker_and_outlive_a_failure(worker, tmp_path):
    worker.probe("one", text=1)
    with pytest.raises(IntegrityError, match="the cause\nthe remedy"):
        worker.probe("two", do="refuse")
    assert worker.probe("three", text=3)["requests"] == [1, 3]
    assert (tmp_path / "out/three/written.txt").read_text() == "3"


@pytest.mark.parametrize(
    ("do", "cause"), [("crash", "ZeroDivisionError: a bug"), ("die", "code 7 and no result. last words")]
)
def test_a_crash_or_a_death_names_the_cause_and_the_log(worker, do, cause):
    worker.probe(text="an earlier result must not be taken for this one's")
    with pytest.raises(ResourceError, match=cause) as caught:
        worker.probe(do=do)
    assert str(worker.log_path) in caught.value.remedy
    assert worker.probe(text="again")["requests"][-1] == "again"


def test_the_callers_tokens_stay_out_and_hub_clients_are_offline(backend, tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "APPTAINERENV_HF_TOKEN", "SINGULARITYENV_HF_TOKEN"):
        monkeypatch.setenv(name, "hf_not_for_stages")
    with probe_worker(backend, tmp_path) as worker:
        variables = worker.probe()["variables"]
    assert "hf_not_for_stages" not in json.dumps(variables)
    assert variables["HF_HUB_OFFLINE"] == "1"


def test_paths_are_text(backend, tmp_path):
    (folder := tmp_path / 'a,b:c "d" $(e) é').mkdir()
    with probe_worker(backend, folder) as worker:
        assert worker.probe(text="here")["assets"] == {"model/weights.txt": "blobs/1"}
    assert (folder / "out/written.txt").read_text() == "here"


def test_what_a_stage_leaves_for_the_cache_reaches_the_next(backend, tmp_path):
    for options, expected in (({"no_cache": True}, []), ({}, ["kept"])):
        with probe_worker(backend, tmp_path, **options) as worker:
            worker.probe(do="cache")
        with probe_worker(backend, tmp_path) as worker:
            assert worker.probe()["cached"] == expected


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_nothing_keeps_running_after_the_host_is_stopped(backend, stop, tmp_path, request):
    program = (
        "import pathlib; from tests.test_backends import probe_worker\n"
        f"with probe_worker({backend!r}, pathlib.Path({str(tmp_path)!r})) as worker: worker.probe(do='hang')"
    )
    host = subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stderr=subprocess.DEVNULL)
    pids = tmp_path / "out/pids.txt"
    eventually(lambda: pids.exists() and pids.read_text())

    def left():
        if backend == "docker":
            return containers(request.getfixturevalue("engine"), tmp_path)
        if backend == "apptainer":  # Its processes have other ids inside, and are known by what they have mounted.
            return [path for path in Path("/proc").glob("[0-9]*") if str(tmp_path) in mounts_of(path)]
        return list(filter(is_running, pids.read_text().split()))

    assert left()
    host.send_signal(stop)
    host.wait()
    eventually(lambda: not left())


def test_a_container_has_no_network_and_can_change_nothing(container, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("APPTAINER_BIND", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as server, probe_worker(container, tmp_path) as worker:
        paths = [str(tmp_path), str(ROOT), "/var/run/docker.sock"]
        seen = worker.probe(do="escape", port=server.getsockname()[1], paths=paths)
        if container == "docker":
            assert engine.api.inspect_container(containers(engine, tmp_path)[0])["HostConfig"]["NetworkMode"] == "none"
    assert "eth0" not in seen["interfaces"]
    assert seen["connect"] == "Connection refused"
    assert {seen[place] for place in ("asset", "code", "cache", "root")} == {"Read-only file system"}
    assert seen["host"] == [] and seen["processes"] <= 2
    assert seen["capabilities"] == ["CapEff:\t0000000000000000"]
    assert min(seen["shared_memory"], seen["scratch"]) > 1 << 30
    assert (tmp_path / "blobs/1").read_text() == "blobs/1"
    assert containers(engine, tmp_path) == []


def test_files_belong_to_a_caller_who_has_no_account_in_the_image(engine, tmp_path, monkeypatch):
    caller = os.getuid() or 43210
    if os.getuid() == 0:
        (tmp_path / "out").mkdir()
        os.chown(tmp_path / "out", caller, caller)
        monkeypatch.setattr(os, "getuid", lambda: caller)
        monkeypatch.setattr(os, "getgid", lambda: caller)
    with probe_worker("docker", tmp_path) as worker:
        assert worker.probe()["user"] == "runner"
        with pytest.raises(ResourceError):
            worker.probe(do="crash")
    assert {(tmp_path / "out" / name).stat().st_uid for name in ("written.txt", "result.json")} == {caller}


def test_apptainer_runs_several_stages_at_once_for_an_ordinary_user_without_an_engine(apptainer, tmp_path):
    with probe_worker("apptainer", tmp_path):
        pass
    program = (
        "import os, pathlib, sys; from tests.test_backends import probe_worker\n"
        "with probe_worker('apptainer', pathlib.Path(sys.argv[1])) as worker:\n"
        "    print(os.getuid(), worker.probe(text=sys.argv[1])['variables']['HOME'])"
    )
    hosts = {}
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        command = as_ordinary_user([sys.executable, "-c", program, folder])
        variables = os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/none"}
        hosts[folder] = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True)
    for folder, host in hosts.items():
        uid, home = host.communicate()[0].split()
        assert (uid != "0", home, (folder / "out/written.txt").read_text()) == (True, "/tmp", str(folder))


def test_apptainer_asks_for_a_gpu_and_a_memory_limit_only_where_they_are_chosen(apptainer, tmp_path):
    with closing(Store()) as store:
        session = Session(store, take(Setup, {"backend": "apptainer", "device": "cpu"}))
        session.provide([], [geo := session.environment("geo")])
        plain = Launch(geo, {}, tmp_path, session.hardware)
        command, variables = session.backend.invocation(plain, "", tmp_path)
        assert not {"--nv", "--memory=5"} & set(command) and variables["APPTAINERENV_CUDA_VISIBLE_DEVICES"] == ""
        on_gpu = replace(plain, hardware=Hardware("cuda", "absent", "GPU-0000"))
        assert {"--nv", "--memory=5"} <= set(session.backend.invocation(replace(on_gpu, memory=5), "", tmp_path)[0])
        shell = replace(geo, command=("sh", "-c", "echo $CUDA_VISIBLE_DEVICES $LD_LIBRARY_PATH"))
        with (tmp_path / "log").open("wb") as log:
            process = session.backend.start(replace(on_gpu, environment=shell), "", log)
            assert b"".join(process.lines()).startswith(b"GPU-0000 /.singularity.d/libs")
            process.stop()


def test_apptainer_without_an_engine_or_an_image_names_the_bundle(apptainer, cli, home):
    refused = cli("images", "build", "geo", "--backend=apptainer", DOCKER_HOST=f"unix://{home}/none", expect=4)
    assert "runner bundle create" in refused.stderr
    assert "module load" in cli("images", "list", "--backend=apptainer", PATH="", expect=4).stderr


def test_a_container_killed_for_memory_says_so(engine, tmp_path):
    with (
        probe_worker("docker", tmp_path, memory="200MB") as worker,
        pytest.raises(ResourceError, match="memory") as caught,
    ):
        worker.probe(do="hog")
    assert "log.txt" in caught.value.remedy
    assert containers(engine, tmp_path) == []


@pytest.fixture
def docker_session(engine):
    with closing(Store()) as store:
        session = Session(store, take(Setup, {"backend": "docker", "device": "cpu"}))
        session.provide([], [session.environment("scorer")])
        yield session


def test_a_gpu_that_containers_cannot_see_names_the_toolkit(docker_session, engine, tmp_path):
    launch = Launch(docker_session.environment("scorer"), {}, tmp_path, Hardware("cuda", "absent", "GPU-0000"))
    [request] = docker_session.backend.container_options(launch, "")["device_requests"]
    assert (request["DeviceIDs"], request["Capabilities"]) == (["GPU-0000"], [["gpu"]])
    with (tmp_path / "log").open("wb") as log, pytest.raises(ResourceError, match="NVIDIA Container Toolkit"):
        docker_session.backend.start(launch, "", log)
    assert containers(engine, tmp_path) == []


def test_a_path_that_the_engine_cannot_see_is_never_an_empty_input(docker_session, tmp_path):
    launch = Launch(docker_session.environment("scorer"), {"in": tmp_path / "gone"}, tmp_path, docker_session.hardware)
    with (tmp_path / "log").open("wb") as log, pytest.raises(ResourceError, match="cannot see"):
        docker_session.backend.start(launch, "", log)


@pytest.fixture
def container_session(container):
    with closing(Store()) as store:
        yield Session(store, take(Setup, {"backend": container, "device": "cpu"}))


def test_a_strangers_container_can_be_a_stage(container_session, tmp_path):
    session = container_session
    script = 'echo \'{"label": "work", "done": 1, "total": 2}\'; echo \'{"outputs": {"n": 1}}\' > "${0%/*}/result.json"'
    stranger = Environment("stranger", image=session.setup.base_image, command=("sh", "-c", script))
    session.provide([], [stranger])
    assert session.backend.identity(stranger).startswith("sha256:")
    with session.worker(stranger, tmp_path, {}) as worker:
        assert [worker.ask(Request(entry=""), name).outputs for name in ("a", "b")] == [{"n": 1}] * 2
    broken = replace(stranger, command=("sh", "-c", 'echo \'{"format": 2}\' > "${0%/*}/result.json"'))
    with session.worker(broken, tmp_path, {}) as worker, pytest.raises(ResourceError, match="contract"):
        worker.ask(Request(entry=""))


def test_images_share_torch_and_hold_bytecode_but_no_build_secrets(docker_session, engine):
    environments = [docker_session.environment(name) for name in ("generator", "scorer")]
    docker_session.provide([], environments)
    tags = list(map(docker_session.backend.identity, environments))
    first, second = (engine.api.inspect_image(tag)["RootFS"]["Layers"] for tag in tags)
    assert first[:4] == second[:4] and first[-1] != second[-1]
    look = "ls /opt/torch/torch/__pycache__ /opt/packages/pydantic/__pycache__; ls /context; env"
    for tag in tags:
        seen = engine.containers.run(tag, ["sh", "-c", look], network_mode="none", remove=True).decode()
        assert "serialization.cpython" in seen and "main.cpython" in seen
        assert "ca.pem" not in seen + json.dumps(engine.api.history(tag))


def test_the_worker_runs_a_single_request_without_a_host(tmp_path, python_of):
    (tmp_path / "request.json").write_text(Request(entry="tasks.device").model_dump_json())
    command = [python_of("scorer"), "-m", "tasks.worker", tmp_path / "request.json"]
    subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, check=True)
    assert json.loads(Path(tmp_path, "result.json").read_text())["outputs"] == {"device": "cpu"}
