"""A lock comes to the target's wheels, whatever machine this is."""

import pytest

from runner.backends.environments import Layer
from runner.bundle.target import Target
from runner.bundle.wheels import Wheelhouse
from runner.contract.errors import InputError, IntegrityError
from runner.options import Setup
from tests.bundle.by_hand import sha256, source_archive, wheel

LINUX, ARM, MAC = "manylinux_2_28_x86_64", "manylinux2014_aarch64", "macosx_14_0_arm64"


@pytest.fixture
def wheels_for(store, private_index, monkeypatch, tmp_path):
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{private_index.url}/simple")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))

    def resolve(lines, platform="linux-x86_64", python="3.11", unlocked=()):
        files = {name: content for name, content in private_index.files.items() if name not in unlocked}
        hashes = " ".join(f"--hash=sha256:{sha256(content)}" for content in files.values())
        lock = Layer("x", "", "".join(f"{line} {hashes}\n" for line in lines))
        found = Wheelhouse(store, Setup(), Target(platform=platform, python=python)).wheels(lock)
        return [path.name.removesuffix(".whl").replace("-1.0", "") for path in found]

    return resolve


def test_markers_and_tags_are_the_targets(wheels_for, private_index):
    tags = ["py3-none-any", "cp311-cp311-manylinux_2_39_x86_64", f"cp311-abi3-{LINUX}", f"cp311-cp311-{LINUX}"]
    tags += [f"cp313-cp313-{ARM}", f"cp311-abi3-{MAC}"]
    private_index.files.update([*(wheel("fast", tag) for tag in tags), wheel("cuda"), wheel("old")])
    lock = ["fast==1.0", "cuda==1.0 ; sys_platform == 'linux'", "old==1.0 ; python_full_version < '3.12'"]
    assert wheels_for(lock) == ["cuda-py3-none-any", f"fast-cp311-cp311-{LINUX}", "old-py3-none-any"]
    assert wheels_for(lock, "linux-aarch64", "3.13") == ["cuda-py3-none-any", f"fast-cp313-cp313-{ARM}"]
    assert wheels_for(lock, "macos-arm64", "3.12") == [f"fast-cp311-abi3-{MAC}"]
    published_later = [wheel("fast", tags[3])[0]]
    assert wheels_for(lock[:1], unlocked=published_later) == [f"fast-cp311-abi3-{LINUX}"]


def test_a_source_archive_is_built_where_the_result_fits_the_target(wheels_for, private_index):
    private_index.files.update([source_archive("pure"), source_archive("native", "cp311-cp311-linux_x86_64")])
    assert wheels_for(["pure==1.0"], "macos-arm64") == ["pure-py3-none-any"]
    assert wheels_for(["native==1.0"]) == ["native-cp311-cp311-linux_x86_64"]
    with pytest.raises(InputError, match="does not run on linux-aarch64"):
        wheels_for(["native==1.0"], "linux-aarch64")


def test_a_download_must_have_the_locks_digest(wheels_for, private_index):
    name, content = wheel("fast")
    private_index.files[name], private_index.served[name] = content, content.replace(b"TAG", b"BAD")
    with pytest.raises(IntegrityError, match="digest in its lock"):
        wheels_for(["fast==1.0"])
    private_index.served.clear()
    assert wheels_for(["fast==1.0"]) == ["fast-py3-none-any"]
