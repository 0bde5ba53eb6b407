"""From `create` to the printed commands, on small things. tests/bundle/test_proof.py does it at full size."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import uuid
from contextlib import closing
from pathlib import Path

import pytest

import runner
from runner.backends.environments import Environment, Layer, image_name
from runner.bundle import own_wheel
from runner.bundle.engine import Shipment
from runner.bundle.needs import Needs, options_by_task
from runner.bundle.target import Target
from runner.contract.errors import InputError, IntegrityError
from runner.options import Setup
from runner.store import Store
from tests.bundle import by_hand
from tests.bundle.site import PYTHON, Site
from tests.command import ROOT, rows_of
from tests.pictures import picture

pytestmark = pytest.mark.slow
TOKEN = "hf_" + "aB" * 17
# Its one metric is the size of all that its stage is given. The stage also writes its variables to the log.
MANIFEST = """
summary = "Counts bytes"
[options]
twice = { type = "bool", default = true, help = "" }
[assets.net]
hub = "lab/net"
licence = "CC0-1.0"
[assets.table]
url = "%s/table.csv?token=in-the-query"
[generate]
assets = { net = "net", table = "table" }
image = "debian:bookworm-slim"
command = ["sh", "-c", '''env >&2; n=$(cat assets/*/* | wc -c); printf '{"outputs": {"resolved": {}, "samples":
  [{"id": "a", "seed": 0, "group": "a", "values": {"size": %%d}}]}}' $n > output/result.json''']
[measures.size]
summary = "Bytes"
direction = "lower"
"""
MODEL = """# /// script
# dependencies = ["labpack"]
# [tool.runner.assets]
# near = { path = "../near.txt" }
# far = { path = "%s" }
# ///
from PIL import Image
from neighbour import SIDE
def generate(samples, context):
    near, far = (int(context.assets[name].read_text()) for name in ("near", "far"))
    return [Image.new("RGB", (SIDE, SIDE), (near + far, context.options["steps"], len(s.prompt))) for s in samples]
"""
METRIC = """# /// script
# [tool.runner]
# direction = "higher"
# ///
def score(samples, context):
    return [sample.image[0, 0].sum() for sample in samples]
"""


@pytest.fixture
def maker(cli, maker_home, tmp_path):
    cli.variables |= {"RUNNER_HOME": str(maker_home), "HF_HUB_CACHE": str(tmp_path / "hub-cache")}
    return cli


def everything_in(*folders):
    return b"".join(path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file())


def test_a_site_with_only_python_gets_the_connected_result(maker, hub, private_index, apptainer, tmp_path):
    hub.publish("lab/net", {"net.bin": b"n" * 100})
    private_index.files["table.csv"] = b"t" * 20
    (tmp_path / "m.pt").write_text("123")
    (tmp_path / "count.toml").write_text(MANIFEST % private_index.url)
    maker.variables |= {"HF_TOKEN": TOKEN, "HOME": str(tmp_path)}
    options = ["--task=count.toml", "--model=m.pt", "--no-twice", "--backend=docker"]
    # The store then has the Hub's file only as a link.
    fetch = [sys.executable, "-c", "import huggingface_hub as h; h.snapshot_download('lab/net')"]
    subprocess.run(fetch, env=os.environ | maker.variables, check=True, capture_output=True)
    with_login = maker("run", *options, "--output=with-login")
    assert "count.toml holds a token" in maker("bundle", "create", "lab.bundle", *options, expect=3).stderr
    assert not [*tmp_path.glob("*.bundle"), *tmp_path.glob(".*.partial")]
    (tmp_path / ".netrc").write_text(f"machine 127.0.0.1 login lab password {private_index.password}")
    plain = MANIFEST.replace("?token=in-the-query", "") % f"http://{private_index.url.partition('@')[2]}"
    (tmp_path / "count.toml").write_text(plain)
    connected = maker.json("run", *options, "--output=run")
    assert connected["metrics"]["size"]["value"] == 123
    said = maker("bundle", "create", "lab.bundle", *options)
    file = tmp_path / "lab.bundle"
    digest = by_hand.sha256(packed := file.read_bytes())
    written = everything_in(tmp_path / "with-login", tmp_path / "run") + (tmp_path / "runner.lock").read_bytes()
    printed = "".join(done.stdout + done.stderr for done in (with_login, said)).encode()
    for secret in (TOKEN, private_index.password, "in-the-query"):
        assert all(secret.encode() not in place for place in (packed, written, printed))
    assert b"HF_HUB_OFFLINE=1" in written and f"--sha256 {digest}" in said.stdout
    listed = {item.name.split()[0]: item.licence for item in runner.bundle.verify(file).contents}
    assert (listed["net"], listed["pydantic"]) == ("CC0-1.0", "MIT") and "debian:bookworm-slim" in listed
    assert "exists" in maker("bundle", "create", "lab.bundle", *options, expect=2).stderr

    site = Site(tmp_path / "the site")
    assert "not the bundle" in site(PYTHON, file, f"--sha256={'0' * 64}", expect=3).stderr
    assert "No container engine" in site(PYTHON, file, expect=4).stderr
    assert not list(site.folder.glob("runner-*")) and by_hand.contents_of(site.store) == {}
    with site.engine():
        line = site(PYTHON, file, f"--sha256={digest}").stdout.splitlines()[-1]
        installed = shlex.split(line)[1]
        site(installed, "gc", "--max-size=0")
        results = [json.loads(site("sh", "-c", f"{line} --json").stdout)]
    cluster = Site(tmp_path / "cluster", ordinary_user=True)
    [command] = cluster.json(installed, "bundle", "install", file, "--backend=apptainer")["commands"]
    results.append(cluster.json(*(word for word in command if not word.startswith(("--offline", "--lock")))))
    assert [result["provenance"]["backend"] for result in results] == ["docker", "apptainer"]
    for part in ("metrics", "protocol", "subject"):
        assert results[0][part] == results[1][part] == connected[part]

    # An installed runner packs itself just as the checkout does.
    packs_itself = "import pathlib; from runner.bundle import own_wheel; own_wheel.write_wheel(pathlib.Path())"
    site(Path(installed).with_name("python"), "-c", packs_itself)
    ours = own_wheel.write_wheel(tmp_path)
    assert (site.folder / ours.name).read_bytes() == ours.read_bytes()
    for big in (site.folder, cluster.folder):
        shutil.rmtree(big)


def test_users_files_and_requirements_travel(maker, private_index, python_of, tmp_path):
    private_index.files.update([by_hand.source_archive("labpack")])
    texts = {
        "work/code/model.py": MODEL % (tmp_path / "far/far.txt"),
        "work/code/neighbour.py": "SIDE = 32",
        "work/code/notes.txt": "not declared",
        "work/near.txt": "10",
        "far/far.txt": "20",
        "work/sum.py": METRIC,
        "work/my prompts.txt": "a cat\ntwo dogs\n",
        "work/reference/.env": TOKEN,
        "work/task.toml": 'like = "sana"\nprompts = "my prompts.txt"\n[assets.unused]\npath = "unused.bin"',
        "work/unused.bin": "not used",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    picture(0).save(tmp_path / "far/real.png")
    (tmp_path / "work/reference/0.png").symlink_to(tmp_path / "far/real.png")
    own = {"model": "work/code/model.py", "metrics": "work/sum.py", "negative-prompt": "$(no) 'a, b'"}
    shared = ["--reference=work/reference", "--max-blank=1", "--no-instruction", "--backend=local"]
    pythons = [f"--python={name}={python_of(name)}" for name in ("generator", "scorer")]
    flags = [f"--{name}={value}" for name, value in own.items()]
    connected = maker.json("run", "--task=work/task.toml", "--steps=3", *shared, *flags, *pythons, "--output=run")

    light = [sys.executable, "-m", "tests.bundle.empty_environments"]
    scoped = [f"--for=task:{name}={value}" for name, value in own.items()]
    create = [*light, "bundle", "create", "lab.bundle", "--task=work/task.toml", "--steps=2,3", *shared, *scoped]
    variables = os.environ | maker.variables | {"UV_INDEX": f"{private_index.url}/simple"}
    subprocess.run(create, cwd=tmp_path, env=variables, check=True)
    packed = (tmp_path / "lab.bundle").read_bytes()
    assert not any(text.encode() in packed for text in (TOKEN, private_index.password, f"{tmp_path}/work"))
    for folder in ("work", "far"):
        shutil.rmtree(tmp_path / folder)

    site = Site(tmp_path / "site")
    site.variables["PYTHONPATH"] = str(ROOT)
    done = site.json(*light, "bundle", "install", tmp_path / "lab.bundle")
    arguments = done["commands"][0][done["commands"][0].index("run") :]
    arrived = {path.name for path in (site.store / "bundles").glob("*/files/**/*") if path.is_file()}
    assert arrived == {
        "model.py",
        "neighbour.py",
        "near.txt",
        "far.txt",
        "sum.py",
        "my prompts.txt",
        "task.toml",
        "0.png",
    }
    previews = site.json(*light, *arguments, "--dry-run")
    assert [(p["settings"]["steps"], p["builds"], p["downloads"]) for p in previews.values()] == [
        (2, [], []),
        (3, [], []),
    ]
    [python] = site.store.glob("environments/generator-*/bin/python")
    site(python, "-c", "import labpack")
    result = site.json(sys.executable, "-m", "runner", *arguments, "--steps=3", *pythons, "--output=run")
    for part in ("metrics", "protocol", "subject"):
        assert result[part] == connected[part]
    assert [row["sum"] for row in rows_of(site.folder / "run")] == [38, 41]


def test_wrong_requests_are_refused_before_any_download(home, tmp_path):
    for task, options, said in (
        ([], {}, "No task"),
        ("demo", {"guidance": 2}, "no option --guidance"),
        ("demo", {"prompts": "builtin"}, "no option --prompts"),
        (["demo", "sana"], {"steps": 0}, "--steps cannot be 0"),
        ("demo", {"python": sys.executable}, "--python names"),
        ("demo", {"python_version": "3.9"}, "Wrong target"),
        ({"demo": {"backend": "docker"}}, {}, "one backend"),
    ):
        with pytest.raises(InputError, match=said):
            runner.bundle.create("lab.bundle", task, backend="local", **options)
    assert by_hand.contents_of(home) == {} and os.listdir() == ["home"]  # noqa: PTH208


def test_a_hub_token_in_a_users_file_is_refused(maker_home, monkeypatch, engine, tmp_path):
    monkeypatch.setenv("RUNNER_HOME", str(maker_home))
    (tmp_path / "m.pt").write_text(f"login({TOKEN!r})")
    (tmp_path / "t.toml").write_text(MANIFEST.replace("assets = {", "# {") % "http://127.0.0.1")
    with pytest.raises(IntegrityError, match=r"m\.pt holds a token"):
        runner.bundle.create(tmp_path / "lab.bundle", tmp_path / "t.toml", model=tmp_path / "m.pt")


def test_offline_all_that_is_missing_is_listed_at_once(cli, home, tmp_path):
    (tmp_path / "model.py").write_text('# /// script\n# dependencies = ["labpack"]\n# ///\n')
    options = ["--task=sana", "--prompts=mjhq-30k", "--offline"]
    said = cli("run", *options, "--model=model.py", "--backend=local", expect=4).stderr
    for needed in ("assets fetch mjhq-prompts mjhq-images", "image-reward", "images build generator scorer", "labpack"):
        assert needed in said
    said = cli("bundle", "create", "lab.bundle", "--task=demo", *options, "--backend=local", expect=4).stderr
    assert "ddpm-cifar10" in said and "mjhq-prompts" in said
    said = cli("run", "--task=coco", "--samples=7000", "--export-samples=list", "--offline", expect=4).stderr
    assert "assets fetch coco-30k-0 coco-30k-1 coco-30k-2`" in said


def test_a_failed_download_does_not_show_its_credentials(cli, home, private_index, tmp_path):
    (tmp_path / "t.toml").write_text(MANIFEST.replace('net = "net", ', "") % private_index.url)
    said = cli("assets", "fetch", "--task=t.toml", expect=4).stderr
    assert "404" in said and private_index.password not in said and "in-the-query" not in said


def test_images_for_another_architecture_are_built_under_tags_of_their_own(engine, home):
    """No emulator is needed: the base image only claims to be for Arm, and nothing in it is run."""
    base = f"runner-test:{uuid.uuid4().hex}"
    _, (config, files) = by_hand.image(base, by_hand.layer(by_hand.member("name", base.encode())))
    manifest = json.dumps([{"Config": "config", "RepoTags": [base], "Layers": ["layer"]}]).encode()
    parts = {"config": config.replace(b"amd64", b"arm64"), "layer": files, "manifest.json": manifest}
    engine.images.load(by_hand.layer(*(by_hand.member(name, content) for name, content in parts.items())))
    environment = Environment("geo", (Layer("geo", "ARG PARENT\nFROM $PARENT\nCOPY requirements.lock /", "lock"),))
    setup, kept = Setup(base_image=base), {}

    def keep(content, _):
        data = content.read()
        kept[digest := by_hand.sha256(data)] = data
        return digest

    with closing(Store()) as store:
        shipment = Shipment(store, setup, Target(platform="linux-aarch64", python="3.11"))
        try:
            shipment.add(environment)
            [image] = shipment.save(keep)
            with pytest.raises(InputError, match="is for arm64"):
                Shipment(store, setup, Target(platform="linux-x86_64", python="3.11")).add(Environment("x", image=base))
        finally:
            for name in (*shipment.sizes, *engine.api.inspect_image(base)["RepoTags"]):
                engine.api.remove_image(name)
    assert image.name == image_name(environment, base) and image.name not in shipment.sizes
    assert json.loads(kept[image.config])["architecture"] == "arm64" and len(image.layers) == 2


def test_an_offline_sweep_lists_what_all_its_runs_lack(cli, home):
    refusal = cli("run", "--task=demo", "--model=lab/one", "--model=lab/two", "--offline", "--backend=local", expect=4)
    assert "lab/one" in refusal.stderr and "lab/two" in refusal.stderr


def test_a_clusters_options_reach_the_sites_command(store):
    given = {"executor": "slurm", "shards": 4, "slurm_option": ["qos=high", "constraint=h100"]}
    [command] = Needs(store, options_by_task({"demo": {}}, given), "local").commands(Setup())
    assert command[1:] == [
        "--executor=slurm",
        "--shards=4",
        "--slurm-option=qos=high",
        "--slurm-option=constraint=h100",
    ]
