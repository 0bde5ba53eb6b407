"""`runner score` from the shell and from Python. Inception's weights are a stand-in."""

import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

import runner
from runner.session import Session
from tests.command import rows_of, values_of
from tests.pictures import picture, picture_folder

pytestmark = pytest.mark.slow


@pytest.fixture
def score(scorer_assets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture_folder(tmp_path / "a", range(6))
    picture_folder(tmp_path / "b", range(10, 16))
    assets = [option.removeprefix("--asset=") for option in scorer_assets]
    return lambda *sets, **options: runner.score(
        *sets, **{"backend": "local", "asset": assets, "metrics": "fid"} | options
    )


def test_an_ordinary_folder_gives_the_number_of_its_clean_copy(score, tmp_path, backend):
    """Mixed sizes, upper-case suffixes, nesting, 16 bits, a link, a fork file and a truncated JPEG."""
    (mess := tmp_path / "mess" / "nested").mkdir(parents=True)
    picture(1, 96, 48).save(tmp_path / "a/001.png")
    picture(2, 64).save(mess / "002.JPG")
    Image.open(mess / "002.JPG").save(tmp_path / "a/002.png")
    picture(3).convert("L").save(tmp_path / "a/003.png")
    Image.fromarray(np.asarray(picture(3).convert("L"), np.uint16) * 257).save(mess / "003.png")
    for name in ("000", "001", "004"):
        shutil.copy(tmp_path / f"a/{name}.png", mess.parent / f"{name}.PNG")
    (mess / "005.png").symlink_to(tmp_path / "a/005.png")
    (mess / "._002.JPG").write_bytes(b"fork")
    (mess / "cut.jpg").write_bytes((mess / "002.JPG").read_bytes()[:700])
    with pytest.raises(runner.RunnerError, match=r"nested/cut .*truncated"):
        score("mess", "b", backend=backend)
    messy, clean = score("mess", "b", max_dropped=0.2, backend=backend), score("a", "b", backend=backend)
    assert messy.metrics["fid"].value == pytest.approx(clean.metrics["fid"].value, rel=1e-5)
    counts = messy.counts
    assert (counts.requested, counts.scored, counts.skipped_files) == (7, 6, 1)
    assert ([drop.id for drop in counts.dropped], counts.converted) == (["nested/cut"], {"grey": 1, "16_bit": 1})
    assert not clean.metrics["fid"].comparable and "too few samples" in clean.warnings[0]


def test_an_unchanged_repeat_starts_no_stage_and_a_changed_image_is_noticed(score, tmp_path, monkeypatch):
    first = score("a", "b")
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in (tmp_path / "a").iterdir():
            archive.write(file, f"a/{file.name}")
    with monkeypatch.context() as patched:
        patched.setattr(Session, "worker", lambda *_: pytest.fail("a stage was started"))
        assert score("a.zip", "b", output="out").metrics == first.metrics
    assert [row["id"] for row in rows_of("out")] == [f"{index:03d}" for index in range(6)]
    assert score("a.zip", "b", no_cache=True).metrics["fid"].value == pytest.approx(
        first.metrics["fid"].value, rel=1e-5
    )
    picture(99).save("a/000.png")
    assert score("a", "b").metrics["fid"].value != pytest.approx(first.metrics["fid"].value, rel=1e-3)
    with pytest.raises(runner.RunnerError, match="holds another run"):
        score("a", "b", output="out")


def test_a_set_against_itself_is_zero_and_black_output_is_refused(score):
    np.save("a.npy", np.stack([picture(seed) for seed in range(6)]))
    assert score("a.npy", "a").metrics["fid"].value == 0
    np.save("black.npy", np.zeros((6, 32, 32, 3), np.uint8))
    with pytest.raises(runner.RunnerError, match="single colour") as caught:
        score("black.npy", "a")
    assert caught.value.exit_code == 3


def test_statistics_stand_for_their_images_under_the_same_protocol_only(score):
    direct = score("a", "b", metrics=None)
    score("b", save_stats="b.npz", metrics="fid,kid")
    saved = score("a", "b.npz", metrics=None)
    assert saved.protocol_hash == direct.protocol_hash
    for name in ("fid", "kid"):
        assert saved.metrics[name].value == pytest.approx(direct.metrics[name].value, rel=1e-6)
    for changed in ({"fid_protocol": "clean"}, {"decode": "pillow"}):
        with pytest.raises(runner.RunnerError, match="another protocol") as caught:
            score("a", "b.npz", **changed)
        assert caught.value.exit_code == 3

    with np.load("b.npz") as file:
        np.savez_compressed("foreign.npz", mu=file["mu"], sigma=file["sigma"])
    foreign = score("foreign.npz", "a")
    assert foreign.metrics["fid"].value == pytest.approx(direct.metrics["fid"].value, rel=1e-5)
    assert foreign.subject["protocol"] == "unknown" and "unknown protocol" in foreign.warnings[-1]


def test_prompt_and_pair_metrics_with_categories_and_a_curve(score, cli, scorer_assets, tmp_path):
    lines = [f"{index}.png;{'xy'[index % 2]};{'long ' * 200 * (index == 5)}picture {index}" for index in range(6)]
    (tmp_path / "p.csv").write_text("My prompts\r\nFile Name;Category;Prompt\r\n" + "\r\n".join(lines), "utf-8-sig")
    command = ["score", "a", "b", "--prompts=p.csv", "--metrics=clip,vqa,ssim,kid_clip", "--curve-at=4", "--output=out"]
    result, rows = cli.json(*command, *scorer_assets), rows_of("out")
    assert rows[1]["prompt"] == "picture 1"
    assert result["categories"]["y"]["clip"]["value"] == pytest.approx(np.mean([row["clip"] for row in rows[1::2]]))
    assert all(m["ci95"][0] < m["value"] < m["ci95"][1] for m in result["metrics"].values())
    assert result["counts"]["truncated_prompts"] == {"clip": 1, "vqa": 0}
    assert [point["count"] for point in result["curve"]] == [4, 6]
    assert result["curve"][1]["metrics"] == values_of(result)
    assert "category" in cli(*command, *scorer_assets).stdout
