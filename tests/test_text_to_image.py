"""The prompt tasks end to end, on small stand-ins with random weights."""

import io
import json
import subprocess
import zipfile

import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from tests import inside
from tests.command import ROOT, rows_of, values_of
from tests.pictures import picture

pytestmark = pytest.mark.slow
PIXELMODEL_STAND_IN = """
import numpy, torch
from PIL import Image

def load_model(path):
    return torch.tensor(numpy.array(Image.open(path))) / 255

def forward(weights, prompt):
    return weights.roll(sum(map(ord, prompt)), 0) * (0.5 + len(prompt) / 100)
"""


def jpeg(seed, width, height):
    picture(seed, width, height).convert("L" if seed == 1 else "RGB").save(file := io.BytesIO(), "JPEG", quality=98)
    return file.getvalue()


def test_sana_through_containers_reports_its_three_scores(cli, engine, tiny_generators, scorer_assets, tmp_path):
    prompts = {"../up": "a cat", "B": "屋根の上の猫", "b": 'a sign: "{<image>}/"'}
    (tmp_path / "p.json").write_text(json.dumps(prompts))
    options = ["--prompts=p.json", "--steps=2", "--seeds-per-prompt=2", "--keep-images=4", "--output=run"]
    result = cli.json(
        "run", "--task=sana", "--backend=docker", "--model", tiny_generators / "sana", *options, *scorer_assets
    )
    assert list(result["metrics"]) == ["clip", "image_reward", "vqa"]
    assert result["metrics"]["vqa"]["summary"].endswith("-xl")
    assert result["protocol"]["sampler"]["size"] == 32
    rows = rows_of(tmp_path / "run")
    assert [row["group"] for row in rows] == [id for id in prompts for _ in range(2)]
    assert all(len({row[name] for row in rows}) == 6 for name in ("seed", *result["metrics"]))
    assert sorted(f"images/{file.name}" for file in (tmp_path / "run/images").iterdir()) == sorted(
        r["image"] for r in rows[:4]
    )
    assert "--keep-images" in cli("score", "run", expect=2).stderr


def test_sd15_records_its_safety_checker_and_the_count(cli, tiny_generators, scorer_assets):
    options = ["--samples=2", "--steps=2", "--safety-checker", "--metrics=clip", "--backend=local"]
    result = cli.json("run", "--task=sd15", "--model", tiny_generators / "sd15", *options, *scorer_assets)
    assert result["protocol"]["sampler"]["safety_checker"] is True
    assert result["counts"]["flagged"] == ["animals-01", "people-01"]


def test_a_scorer_that_cannot_load_stops_the_run_before_generation(cli, tiny_generators, tmp_path):
    (tmp_path / "clip").mkdir()
    (tmp_path / "clip/config.json").write_text("{}")
    options = ["--metrics=clip", "--asset=clip-l14=clip", "--output=run", "--backend=local"]
    assert "clip-l14" in cli("run", "--task=sana", "--model", tiny_generators / "sana", *options, expect=3).stderr
    assert not (tmp_path / "run/stages/generate").exists()


def test_mjhq_brings_its_references_and_scoring_and_stays_balanced(cli, tiny_generators, scorer_assets, tmp_path):
    table = {f"h{n}": {"prompt": f"picture {n}", "category": ["art", "food"][n // 4]} for n in range(8)}
    (tmp_path / "meta.json").write_text(json.dumps(table))
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        for number, (id, entry) in enumerate(table.items()):
            archive.writestr(f"{entry['category']}/{id}.jpg", jpeg(number, 80, 64))
    sets = ["--prompts=mjhq-30k", "--asset=mjhq-prompts=meta.json", "--asset=mjhq-images=images.zip"]
    options = ["--samples=4", "--steps=2", "--metrics=fid,clip,ssim", "--output=run", "--backend=local"]
    result = cli.json("run", "--task=sana", "--model", tiny_generators / "sana", *sets, *options, *scorer_assets)
    assert [row["image"] for row in rows_of(tmp_path / "run")] == [f"images/h{n}.jpg" for n in (0, 1, 4, 5)]
    assert Image.open(tmp_path / "run/images/h0.jpg").format == "JPEG"
    assert (result["counts"]["reference"], result["protocol"]["decoding"]["reference"]["fit"]) == (4, 32)
    assert list(result["categories"]["art"]) == list(result["categories"]["food"]) == ["fid", "clip", "ssim"]
    [paper] = result["published"]
    assert paper["values"] is None and "samples is 4, not 30000" in paper["differs"] and paper["notes"]


def test_coco_equals_the_protocol_run_directly(cli, hub, scorer_assets, tmp_path, python_of):
    # The model reads the first one's last space, and the stand-in CLIP's score of the third is clamped.
    captions = ["a cat ", "two dogs", "boats", "a red kite", "snow", "a bus", "a train"]
    rows = [{"image": {"bytes": jpeg(n, 70 + 9 * n, 60)}, "caption": text} for n, text in enumerate(captions)]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "shard.parquet")
    # The other shards are not there to fetch.
    shard = {"data/train-00000-of-00010-0.parquet": (tmp_path / "shard.parquet").read_bytes()}
    hub.publish("sayakpaul/coco-30-val-2014", shard)
    (tmp_path / "model.py").write_text(PIXELMODEL_STAND_IN)
    picture(0).save(tmp_path / "model.png")
    command = ["run", "--task=coco", "--samples=5", "--backend=local", *scorer_assets]
    home = {"RUNNER_HOME": tmp_path / "home"}
    pythons = [f"--python={name}={python_of(name)}" for name in ("generator", "scorer")]
    result = cli.json(*command, *pythons, "--model=model.py", "--output=run", **home)

    for index, row in enumerate(rows[:5]):
        (tmp_path / f"{index}.jpg").write_bytes(row["image"]["bytes"])
    (tmp_path / "captions.txt").write_text("\n".join(row["caption"] for row in rows[:5]))
    oracle = [python_of("scorer"), ROOT / "tests/scorer/coco_protocol.py", inside.stand_ins("scorer") / "assets"]
    expected = subprocess.run(oracle, cwd=tmp_path, env=inside.variables("scorer"), stdout=subprocess.PIPE, check=True)
    assert values_of(result) == pytest.approx(json.loads(expected.stdout.splitlines()[-1]), rel=1e-4)
    assert min(values_of(result).values()) > 0
    assert result["published"][0]["values"] is None

    # The official layout, with images that were generated elsewhere.
    official = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in range(7)],
        "annotations": [{"image_id": n, "caption": row["caption"]} for n, row in enumerate(rows)],
    }
    (tmp_path / "captions.json").write_text(json.dumps(official))
    (tmp_path / "val").mkdir()
    for index, row in enumerate(rows):
        (tmp_path / f"val/{index}.jpg").write_bytes(row["image"]["bytes"])
    elsewhere = cli.json(
        *command, *pythons, "--prompts=captions.json", "--reference=val", "--images=run/images", **home
    )
    assert values_of(elsewhere) == pytest.approx(values_of(result), rel=1e-6)
