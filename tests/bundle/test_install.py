"""Installing is all or nothing, and what it brought stays."""

import io
import os
import resource
import signal
import subprocess
import tarfile
import uuid
from contextlib import suppress
from itertools import count

import pytest
from docker.errors import NotFound

import runner
from runner.backends.apptainer_layers import stack_layer, unpack_layer
from runner.bundle import installing
from runner.contract.errors import IntegrityError, ResourceError
from tests.bundle import by_hand
from tests.bundle.by_hand import contents_of, layer, link, member, sha256
from tests.bundle.site import Site

WEIGHTS, PROMPTS = b"w" * 3_000_000, b"a cat"
WHEEL_NAME, WHEEL = by_hand.wheel("labpack")


def write(path, backend, *, name="runner-test:1", layers=None, **image):
    index = {"assets": [sha256(WEIGHTS)], "files": {"p.txt": sha256(PROMPTS)}, "commands": [["--prompts=\0/p.txt"]]}
    if backend == "local":
        parts, index["wheels"] = [WHEEL], {WHEEL_NAME: sha256(WHEEL)}
        index["environments"] = [{"name": "geo", "layers": [], "wheels": [WHEEL_NAME]}]
    else:
        entry, parts = by_hand.image(name, *(layers or [layer(member("name", name.encode()))]), **image)
        index["images"] = [entry]
    path.write_bytes(by_hand.bundle([WEIGHTS, PROMPTS, *parts], backend=backend, **index))
    return path


@pytest.fixture
def tag(engine):
    yield (name := f"runner-test:{uuid.uuid4().hex}")
    with suppress(NotFound):
        engine.api.remove_image(name)


@pytest.fixture(params=["local", "apptainer", "docker"])
def file(request, home, tmp_path):
    name = request.getfixturevalue("tag") if request.param == "docker" else "runner-test:1"
    return write(tmp_path / "lab.bundle", request.param, name=name)


def image_ids(request, name):
    if "engine" not in request.fixturenames:
        return []
    return [image["Id"] for image in request.getfixturevalue("engine").api.images(name)]


def test_ctrl_c_at_any_point_leaves_the_store_and_the_engine_as_they_were(file, home, request, monkeypatch):
    (home / "locks").mkdir(parents=True)
    (home / "assets/earlier").mkdir(parents=True)
    before, name = contents_of(home), "".join(i.name for i in index_of(file).images)
    steps = [(installing._Installer, "_count"), (installing, "write_whole"), (os, "rename"), (os, "replace")]
    for stop_at in count():
        calls = count()

        def interrupting(real, calls=calls, stop_at=stop_at):
            def step(*arguments, **options):
                done = real(*arguments, **options)
                if next(calls) == stop_at:
                    raise KeyboardInterrupt
                return done

            return step

        with monkeypatch.context() as patched, suppress(KeyboardInterrupt):
            for owner, method in steps:
                patched.setattr(owner, method, interrupting(getattr(owner, method)))
            runner.bundle.install(file)
            break
        assert (contents_of(home), image_ids(request, name)) == (before, [])
    assert stop_at > 10 and len(runner.bundle.installed()) == 1
    assert len(image_ids(request, name)) == (index_of(file).backend == "docker")


def index_of(file):
    with installing.verified(file, None) as (_, index):
        return index


def test_a_disk_that_fills_up_leaves_nothing(file, home, request):
    limits, name = resource.getrlimit(resource.RLIMIT_FSIZE), "".join(i.name for i in index_of(file).images)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(WEIGHTS) // 2, limits[1]))
    try:
        with pytest.raises(ResourceError, match="Nothing was installed"):
            runner.bundle.install(file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (contents_of(home), image_ids(request, name)) == ({}, [])


def test_a_file_that_changes_after_it_was_verified_is_refused(file, home, monkeypatch):
    def change(*_):
        with file.open("r+b") as opened:
            opened.seek(100_000)
            opened.write(b"!")

    monkeypatch.setattr(installing, "require_space", change)
    with pytest.raises(IntegrityError, match="changed after"):
        runner.bundle.install(file)
    assert contents_of(home) == {}


def test_an_engine_that_refuses_or_is_absent_changes_nothing(cli, home, engine, tag, tmp_path):
    runner.bundle.install(write(tmp_path / "first", "docker", name=tag))
    before, earlier = contents_of(home), engine.api.inspect_image(tag)["Id"]
    write(tmp_path / "second", "docker", name=tag, diff_ids=[f"sha256:{'0' * 64}"])
    assert "refused" in cli("bundle", "install", "second", expect=4).stderr
    assert "--backend apptainer" in cli("bundle", "install", "second", DOCKER_HOST=f"unix://{home}/no", expect=4).stderr
    assert (contents_of(home), engine.api.inspect_image(tag)["Id"]) == (before, earlier)


def test_a_tag_that_the_bundle_moved_is_put_back(home, engine, tag, tmp_path, monkeypatch):
    runner.bundle.install(write(tmp_path / "first", "docker", name=tag))
    earlier = engine.api.inspect_image(tag)["Id"]
    monkeypatch.setattr(installing, "write_whole", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        runner.bundle.install(write(tmp_path / "second", "docker", name=tag, layers=[layer(member(tag, b"other"))]))
    assert engine.api.inspect_image(tag)["Id"] == earlier


@pytest.mark.parametrize("backend", ["local", "apptainer"])
def test_gc_and_prune_spare_a_bundle_until_it_is_removed(backend, cli, home, tmp_path, request):
    if backend == "apptainer":
        request.getfixturevalue("apptainer")
    done = runner.bundle.install(file := write(tmp_path / "lab.bundle", backend))
    assert f"--prompts={done.folder}/files/p.txt" in cli("bundle", "list").stdout
    before = contents_of(home)
    (done.folder / "files/p.txt").write_text("edited")
    (home / "assets" / sha256(WEIGHTS) / "content").write_text("damaged")
    assert runner.bundle.install(file) == done
    cli("gc", "--max-size=0")
    assert "nothing" in cli("images", "prune", f"--backend={backend}").stdout
    assert contents_of(home) == before and WEIGHTS in before.values()
    for python in home.glob("environments/*/bin/python"):
        subprocess.run([python, "-B", "-c", "import labpack"], check=True)
    cli("bundle", "remove", "no such", expect=2)
    cli("bundle", "remove", done.sha256[:6])
    cli("gc", "--max-size=0")
    assert not [name for name, content in contents_of(home).items() if content]


def test_prune_spares_a_bundles_images_until_it_is_removed(cli, home, tmp_path, monkeypatch):
    with (site := Site(tmp_path / "site")).engine():
        monkeypatch.setenv("DOCKER_HOST", site.variables["DOCKER_HOST"])
        done = runner.bundle.install(write(tmp_path / "lab.bundle", "docker", name="runner-model:1"))
        assert "nothing" in cli("images", "prune", "--backend=docker").stdout
        runner.bundle.remove(done.sha256)
        assert "runner-model:1" in cli("images", "prune", "--backend=docker").stdout


def stacked(folder, *layers):
    (root := folder / "root").mkdir()
    for number, content in enumerate(layers):
        (unpacked := folder / str(number)).mkdir()
        unpack_layer(io.BytesIO(content), unpacked)
        stack_layer(unpacked, root)
    return root


def test_layers_stack_as_the_image_specification_says(tmp_path):
    lower = [member(name, b"lower") for name in ("a/gone", "a/kept", "b/hidden", "c/now-a-file/x", "replaced")]
    lower += [member("bin/su", b"", mode=0o4755, mtime=1234), link("twin", "a/kept", tarfile.LNKTYPE)]
    upper = [member("a/.wh.gone"), member("b/new", b"upper"), member("b/.wh..wh..opq"), link("short", "/a/kept")]
    root = stacked(
        tmp_path, layer(*lower), layer(*upper, member("c/now-a-file", b"upper"), member("replaced", b"upper"))
    )
    assert {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()} == {
        **dict.fromkeys(["a/kept", "twin"], b"lower"),
        **dict.fromkeys(["b/new", "c/now-a-file", "replaced"], b"upper"),
        "bin/su": b"",
    }
    assert str((root / "short").readlink()) == "/a/kept" and (tmp_path / "0/replaced").read_bytes() == b"lower"
    assert (root / "a/kept").samefile(tmp_path / "0/a/kept")
    assert ((root / "bin/su").stat().st_mode & 0o7777, (root / "bin/su").stat().st_mtime) == (0o755, 1234)


def test_no_layer_reaches_outside_the_store(home, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "mine").write_text("mine")
    door = link("door", str(outside))
    for members in (
        [member("../../../outside/new")],
        [door, member("door/new")],
        [door, link("door/new", "x")],
        [door, link("copy", "door/mine", tarfile.LNKTYPE)],
        [link("copy", "../../../outside/mine", tarfile.LNKTYPE)],
    ):
        with pytest.raises(IntegrityError):
            runner.bundle.install(write(tmp_path / "bad", "apptainer", layers=[layer(*members)]))
        assert contents_of(home) == {}
    lower = layer(door, link(".singularity.d", str(outside)))
    upper = layer(member("door/new"), member("door/.wh.mine"), member(".wh..."), member(f"{outside}/new"))
    runner.bundle.install(write(tmp_path / "odd", "apptainer", layers=[lower, upper]))
    assert [(path.name, path.stat().st_nlink) for path in outside.iterdir()] == [("mine", 1)]
