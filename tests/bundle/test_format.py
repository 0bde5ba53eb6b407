"""The file format: what opens, and what is refused before the store is touched."""

import io
import os
import subprocess
import tarfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import runner
from runner.bundle import archive
from runner.contract.errors import InputError, IntegrityError
from runner.progress import Meter
from tests.bundle import by_hand
from tests.bundle.by_hand import link, member, sha256

GOOD = by_hand.bundle([b"weights", b"", b"p" * 700], assets=[sha256(b"weights")], files={"a/b.txt": sha256(b"")})
reusing_folders = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def refusal(home, tmp_path):
    def install(content, expected=IntegrityError, **options):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(expected) as caught:
            runner.bundle.install(tmp_path / "file", **options)
        assert not home.exists()
        return str(caught.value)

    return install


@reusing_folders
@given(st.lists(st.binary(max_size=1100) | st.sampled_from([511, 512, 300_000, (1 << 20) + 1]).map(bytes), max_size=5))
def test_what_is_written_is_read_back_and_is_a_plain_tar_file(tmp_path, contents):
    with (path := tmp_path / "file").open("wb") as file:
        writer = archive.Writer(file, Meter(), 0)
        digests = [writer.add(io.BytesIO(content), len(content)) for content in contents]
        digest = writer.finish(b"index", b"zip")
    assert (digest, digests) == (sha256(path.read_bytes()), list(map(sha256, contents)))
    with path.open("rb") as file, tarfile.open(path) as plain:
        reader = archive.Reader(file, path)
        assert (reader.digest, reader.index) == (digest, b"index")
        reader.name_data(digests)
        for number, content in enumerate(contents):
            with reader.open(digests[number], lambda _: None) as opened:
                assert opened.read() == plain.extractfile(f"data/{number}").read() == content


def test_the_digest_is_that_of_sha256sum_and_can_be_required(cli, tmp_path, refusal):
    (tmp_path / "good").write_bytes(GOOD)
    digest = subprocess.check_output(["sha256sum", tmp_path / "good"], text=True).split()[0]
    assert cli.json("bundle", "verify", "good", f"--sha256={digest.upper()}")["sha256"] == digest
    assert digest in cli("bundle", "verify", "good", f"--sha256={'0' * 64}", expect=3).stderr
    assert "not the bundle" in refusal(by_hand.bundle(), sha256=digest)
    for slip in ("", digest[:12]):  # An unset shell variable must not switch the check off.
        assert "not a digest" in refusal(GOOD, InputError, sha256=slip)


def test_every_flipped_byte_is_refused(home, tmp_path):
    with (tmp_path / "file").open("wb", buffering=0) as file:
        for place, byte in enumerate(GOOD):
            os.pwrite(file.fileno(), GOOD[:place] + bytes([byte ^ (1 << place % 8)]) + GOOD[place + 1 :], 0)
            with pytest.raises(IntegrityError):
                runner.bundle.install(file.name)
    assert not home.exists()


@reusing_folders
@given(st.integers(0, len(GOOD) - 1) | st.sampled_from(range(0, len(GOOD), 512)), st.binary(min_size=1))
def test_a_cut_or_lengthened_file_is_refused(refusal, length, extra):
    assert "cut short" in refusal(GOOD[:length])
    assert "after its end" in refusal(GOOD + extra)


@reusing_folders
@given(st.integers(0, len(GOOD)), st.integers(0, 1024), st.binary(min_size=1, max_size=600))
def test_any_splice_is_refused_without_a_crash(refusal, place, removed, inserted):
    if (changed := GOOD[:place] + inserted + GOOD[place + removed :]) != GOOD:
        refusal(changed, (IntegrityError, InputError))


@pytest.mark.parametrize(
    "stranger",
    [
        member("../outside", b"x"),
        member("/absolute", b"x"),
        member("data/0", b"again"),
        member("data/1", b"not listed"),
        member("index.json", b"{}"),
        member("data/" + "long" * 50, b"x"),
        member("data/1", mode=0o4755),
        member("data/1", type=tarfile.DIRTYPE),
        member("data/1", size=1 << 60),
        member("data/1", size=-512),
        link("data/1", "/etc"),
        link("data/1", "data/0", tarfile.LNKTYPE),
    ],
    ids=lambda header: str(sum(header[:512])),
)
def test_a_member_that_is_not_ours_is_refused_although_the_seal_holds(refusal, stranger):
    assert "damaged" in refusal(by_hand.bundle([b"x"], before_index=stranger))


@pytest.mark.parametrize(
    "index",
    [
        *({"files": {path: sha256(b"x")}} for path in ("../x", "a/../../x", "/x", "", "a//b", "./a", "a\0")),
        {"files": {"a": sha256(b"x"), "a/b/c": sha256(b"x")}},
        {"files": {"a": sha256(b"absent")}},
        {"folders": ["../x"]},
        {"assets": ["../x"]},
        {"requirements": {"../x.lock": ""}},
        {"wheels": {"../x-1-py3-none-any.whl": sha256(b"x")}},
        {"environments": [{"name": "../x", "layers": [], "wheels": []}]},
        {"environments": [{"name": "x", "layers": [], "wheels": ["x-1-py3-none-any.whl"]}]},
        {"images": [{"name": "x", "identity": "x", "config": "../x", "layers": []}]},
        {"pins": {"lab/net": {"files": {"../x": {"sha256": sha256(b"x"), "size": 1}}}}},
    ],
)
def test_an_index_that_leaves_the_store_is_refused(refusal, index):
    assert "index is wrong" in refusal(by_hand.bundle([b"x"], **index))


def test_content_cannot_enter_the_store_under_another_digest(home, tmp_path):
    (tmp_path / "file").write_bytes(by_hand.bundle([b"x"], members=[sha256(b"y")], assets=[sha256(b"y")]))
    with pytest.raises(IntegrityError, match="not what its index says"):
        runner.bundle.install(tmp_path / "file")
    assert by_hand.contents_of(home) == {}


def test_another_platform_python_or_format_is_refused_by_name(refusal, tmp_path):
    here = {"platform": by_hand.this_platform(), "python": by_hand.this_python()}
    for change in ({"platform": "macos-arm64"}, {"python": "3.99"}):
        assert f"made for {(here | change)['platform']}" in refusal(by_hand.bundle(target=here | change), InputError)
        assert runner.bundle.verify(tmp_path / "file").target.model_dump() == here | change
    assert "format 2" in refusal(GOOD.replace(b"runner bundle 1", b"runner bundle 2"))
    assert "not a bundle" in refusal(b"a letter", InputError)
    assert "serves --backend local" in refusal(GOOD, InputError, backend="docker")


def test_the_limits_hold_for_reading_and_writing(refusal, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(archive, "MAX_INDEX_BYTES", 100)
        assert "limits" in refusal(GOOD)
    monkeypatch.setattr(archive, "MAX_MEMBERS", 1)
    assert "limits" in refusal(GOOD)
    writer = archive.Writer(io.BytesIO(), Meter(), 0)
    with pytest.raises(IntegrityError, match="changed while"):
        writer.add(io.BytesIO(b"grown"), 2)
    writer.add(io.BytesIO(), 0)
    with pytest.raises(InputError, match="one zip or tar"):
        writer.add(io.BytesIO(), 0)
