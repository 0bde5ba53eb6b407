import hashlib
import json
import os
import subprocess
import sys

import pytest

from runner.assets import Assets
from runner.assets.selection import select
from runner.assets.sources import checkpoint_from_text, source_from_origin
from runner.catalog import builtin_catalog
from runner.catalog.models import AssetSource
from runner.contract.errors import InputError, IntegrityError
from runner.options import Fetching

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "pytorch_model.bin": b"old", "README.md": b"hi"}
WEIGHTS = hashlib.sha256(b"weights").hexdigest()


def manifest(tmp_path, source):
    text = (
        f'like = "demo"\n[assets.mine]\n{source}\n[generate]\nassets = {{ model = "mine" }}\n[metrics]\nssim = "ssim"'
    )
    (tmp_path / "task.toml").write_text(text)
    return "--task=task.toml"


def pinned(hub, tmp_path):
    commit = hub.publish("lab/net", FILES)
    pin = f'files."model.safetensors" = {{ size = 7, sha256 = "{WEIGHTS}" }}'
    return manifest(tmp_path, f'hub = "lab/net"\nrevision = "{commit}"\n{pin}')


def test_the_first_fetch_is_locked_and_later_ones_must_match(cli, hub, home, tmp_path):
    commit = hub.publish("lab/net", FILES)
    assert "runner.lock" in cli("assets", "fetch", "lab/net").stderr
    locked = json.loads((tmp_path / "runner.lock").read_text())["assets"]["lab/net"]
    assert (locked["revision"], locked["files"]["model.safetensors"]["sha256"]) == (commit, WEIGHTS)
    assert sorted(hub.downloads) == ["config.json", "model.safetensors"]

    hub.publish("lab/net", FILES | {"model.safetensors": b"retrained"})
    cli("assets", "fetch", "lab/net", RUNNER_HOME=tmp_path / "colleague")
    assert (tmp_path / "colleague/assets" / WEIGHTS / "content").read_bytes() == b"weights"
    hub.tampered = True
    assert "lab/net" in cli("assets", "fetch", "lab/net", RUNNER_HOME=tmp_path / "third", expect=3).stderr
    assert not list(tmp_path.glob(f"third/assets/{WEIGHTS}/*"))


def test_a_changed_asset_is_named_and_can_be_fetched_again(cli, hub, home, tmp_path):
    task = pinned(hub, tmp_path)
    cli("assets", "fetch", task)
    assert not (tmp_path / "runner.lock").exists()
    blob = home / "assets" / WEIGHTS / "content"
    before = blob.stat()
    blob.write_bytes(b"weighty")
    os.utime(blob, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "The asset mine has changed" in cli("assets", "verify", task, expect=3).stderr
    refusal = cli("run", task, "--python", sys.executable, expect=3).stderr
    assert "The asset mine has changed" in refusal and "runner assets fetch" in refusal
    assert cli.json("assets", "fetch", task)[0]["state"] == "verified"
    assert blob.read_bytes() == b"weights"


def test_the_hub_cache_is_reused_offline_too(cli, hub, home, tmp_path):
    task = pinned(hub, tmp_path)
    program = "import huggingface_hub as hub; hub.snapshot_download('lab/net')"
    subprocess.run([sys.executable, "-c", program], env=os.environ | cli.variables, check=True, capture_output=True)
    hub.downloads.clear()
    cli("assets", "fetch", task, "--offline")
    cli("assets", "fetch", "lab/net", "--offline")
    cli("assets", "fetch", "lab/net")
    assert hub.downloads == []


def test_offline_names_all_that_is_missing_at_once(cli, hub, home):
    refusal = cli("run", "--task=sana", "--offline", "--backend=local", expect=4).stderr
    for name in ("sana", "clip-l14", "bert-tokenizer", "flan-t5-xl-tokenizer", "runner images build generator scorer"):
        assert name in refusal
    assert hub.downloads == []


def test_a_url_is_checked_against_the_digest_in_its_name(cli, hub, home, tmp_path):
    hub.publish("lab/net", FILES)
    url = f'url = "{hub.url}/lab/net/resolve/main/model.safetensors"'
    cli("assets", "fetch", manifest(tmp_path, f'{url}\nsha256_prefix = "00000000"'), expect=3)
    cli("assets", "fetch", manifest(tmp_path, f'{url}\nsha256_prefix = "{WEIGHTS[:8]}"'))
    assert WEIGHTS in (tmp_path / "runner.lock").read_text()
    assert "--asset mine=PATH" in cli("assets", "fetch", manifest(tmp_path, f'url = "{hub.url}/gone"'), expect=4).stderr


def test_a_git_commit_is_an_asset(cli, home, tmp_path):
    (repository := tmp_path / "research").mkdir()
    (repository / "net.py").write_bytes(b"weights")
    author = "-c user.name=test -c user.email=test@example.com"
    git = f"git init -q -b work && git add . && git {author} commit -qm first && git rev-parse HEAD"
    commit = subprocess.run(git, shell=True, cwd=repository, capture_output=True, text=True, check=True).stdout.strip()
    cli("assets", "fetch", manifest(tmp_path, f'git = "{repository.as_uri()}"\nrevision = "work"'))
    [locked] = json.loads((tmp_path / "runner.lock").read_text())["assets"].values()
    assert locked == {"revision": commit, "files": {"net.py": {"sha256": WEIGHTS, "size": 7}}}
    assert len(cli.json("assets", "verify")) == 1


def test_unknown_repositories_and_revisions_are_bad_input(cli, hub, home):
    hub.publish("lab/net", FILES)
    for name in ("lab/other", "lab/net@v9", "lab/net:absent.pt", "incepton"):
        cli("assets", "fetch", name, expect=2)


def test_code_is_never_run_straight_from_the_hub(cli, hub, home):
    hub.publish("lab/toy", {"model.py": b"", "model.png": b""})
    refusal = cli("run", "--task=demo", "--model=lab/toy", "--metrics=ssim", "--python", sys.executable, expect=2)
    assert "never run straight from the Hub" in refusal.stderr


def test_supplied_content_is_marked_unless_it_is_the_pinned_one(store, tmp_path):
    known = {"net": AssetSource(hub="lab/net", revision="1", files={"a.bin": {"sha256": WEIGHTS, "size": 7}})}
    for content, standing in ((b"weights", "pinned"), (b"others", "supplied")):
        (tmp_path / "copy.bin").write_bytes(content)
        asset = Assets(store, known, Fetching(asset=["net=copy.bin"])).require(["net"])["net"]
        assert (asset.standing, asset.digest) == (standing, hashlib.sha256(content).hexdigest())
    with pytest.raises(IntegrityError, match="differs from its pin"):
        Assets(store, {"net": AssetSource(path="copy.bin", files=known["net"].files)}, Fetching()).require(["net"])
    for wrong in ("net", "nett=copy.bin", "net=absent.bin"):
        with pytest.raises(InputError):
            Assets(store, known, Fetching(asset=[wrong]))


def test_one_set_of_weights_is_taken_from_a_snapshot():
    wanted = [
        "model_index.json",
        "text_encoder/config.json",
        "text_encoder/model-00001-of-00002.safetensors",
        "text_encoder/model-00002-of-00002.safetensors",
        "text_encoder/model.safetensors.index.json",
        "tokenizer/tokenizer.model",
        "transformer/diffusion_pytorch_model.fp16.safetensors",
        "unet/diffusion_pytorch_model.safetensors",
        "vae/diffusion_pytorch_model.bin",
    ]
    others = [
        "v1-5-pruned.safetensors",
        "README.md",
        "text_encoder/model.fp16-00001-of-00002.safetensors",
        "text_encoder/model.safetensors.index.fp16.json",
        "unet/diffusion_pytorch_model.bin",
        "unet/diffusion_pytorch_model.non_ema.safetensors",
        "unet/diffusion_flax_model.msgpack",
    ]
    assert select(others + wanted, AssetSource(hub="a/b")) == wanted


def test_every_origin_in_a_message_can_be_fetched_by_that_name():
    for source in builtin_catalog().assets.values():
        assert source_from_origin(source.origin).origin == source.origin


def test_a_checkpoint_is_found_under_the_first_customary_name(cli, hub, store, tmp_path):
    files = {"model.pt": b"later", "model.safetensors": b"weights", "optimizer.bin": b"other"}
    commit = hub.publish("lab/sat", files)
    for text, fetched in (("lab/sat", "model.safetensors"), (f"lab/sat@{commit}:model.pt", "model.pt")):
        cli("assets", "fetch", checkpoint_from_text(text).origin)
        assert hub.downloads.pop() == fetched and not hub.downloads
    (tmp_path / "step-9").mkdir()
    for name, data in files.items():
        (tmp_path / "step-9" / name).write_bytes(data)
    assert Assets(store, {"c": checkpoint_from_text("step-9")}, Fetching()).require(["c"])["c"].digest == WEIGHTS
