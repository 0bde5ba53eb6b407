"""The fmow task on a small tree, a random checkpoint and stand-in scorers."""

import json
import shutil
from contextlib import closing

import pytest

import runner
from runner.catalog import load_task
from runner.digests import digest_bytes, digest_file
from runner.results import read_evaluation
from runner.running.fmow import flowsat_hash
from runner.running.jobs import new_job
from runner.running.published import published_rows
from runner.scoring.intervals import interval
from runner.session import Session
from runner.sets.fmow import list_candidates
from runner.sets.fmow.lists import read_categories, read_ids
from runner.sets.fmow.sidecars import describe
from runner.store import Store
from tests import inside
from tests.command import Command, rows_of, values_of
from tests.flowsat import UPSTREAM
from tests.pictures import picture_folder

slow = pytest.mark.slow
IDS = ["0000006/0000006_10_rgb", "0000001/0000001_2_rgb"]


@pytest.fixture(scope="module")
def tree():
    return inside.stand_ins("geo")


@pytest.fixture(scope="module")
def typed(tree, tiny_generators, scorer_assets):
    """The command as it is typed for FlowSat's script, and then what is ours."""
    paths = [
        "--checkpoint",
        tiny_generators / "flowsat/checkpoint",
        "--pretrained_sana",
        tiny_generators / "flowsat/base",
    ]
    paths += ["--fmow_test_root", tree / "test", "--caption_root", tree / "captions", "--test_gt_mapping", ""]
    protocol = "--num_samples 26 --num_steps=4 --guidance_scale 2.5 --resolution 64 --batch_size 8 --dtype fp32"
    others = "--uncond_metadata zero --text_encoder fp32-eager --max_caption_len 256 --num_workers 0 --save_images"
    ours = ["--max-dropped=0.15", "--device=cpu", *scorer_assets]
    return ["run", "--task=fmow", *paths, *protocol.split(), *others.split(), "--load-guard", "5", *ours]


@pytest.fixture(scope="module")
def finished(typed, tmp_path_factory):
    cli = Command(tmp_path_factory.mktemp("fmow"))
    return cli.folder / "run", cli.json(*typed, "--output_dir", "run", "--curve_at", "10")


def test_the_check_values():
    vector = describe({"gsd": 0.5123, "cloud_cover": 7, "timestamp": "2016-07-15T00:00:00Z"})["vector"]
    assert vector == pytest.approx([500, 500, 512.3, 70, 300, 7000 / 12, 15000 / 31])
    assert describe({"timestamp": "2016-xx-15"})["vector"] == pytest.approx(
        [500, 500, 1000, 0, 3500 / 12, 500, 15000 / 31]
    )
    assert describe({"raw_location_lon": 90, "raw_location_lat": None})["vector"][:2] == [750, 500]
    paths = {"fmow_test_root": "data/test", "caption_root": "data/captions"}
    defaults = {name: option.default for name, option in load_task("fmow").options.items()}
    assert flowsat_hash(defaults | paths, 10000, 42) == "b98450877eb0"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ids.json", json.dumps([dict(zip(("seq_id", "stem"), id.split("/"), strict=True)) for id in IDS])),
        ("ids.json", json.dumps(IDS)),
        ("ids.txt", "\ufeff0000006\\0000006_10_rgb.tif\r\n\r\n 0000001_2_rgb \r\n"),
        ("ids.csv", "Reference ids\nSeq ID;Stem\n6;0000006_10_rgb\n1;0000001_2_rgb\n"),
    ],
)
def test_id_lists(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_ids(tmp_path / name) == IDS
    (tmp_path / "bad.txt").write_text("../0000001_2_rgb")
    with pytest.raises(runner.RunnerError, match="not an id"):
        read_ids(tmp_path / "bad.txt")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.json", '{"0000006": "port"}'),
        ("m.json", '[{"input": "test_gt/port/port_3", "output": "test/0000006"}]'),
        ("m.jsonl", '{"id": "0000006", "category": "port"}\n'),
        ("m.csv", "seq_id,Class\n6,port\n"),
    ],
)
def test_category_mappings(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_categories(tmp_path / name) == {"6": "port"}


@slow
def test_order_and_metadata_equal_upstreams_and_captions_are_noticed(tree, tmp_path):
    def listed(limit=26):
        return list_candidates(tmp_path / "t/test", tmp_path / "t/captions", None, limit, with_metadata=True)

    shutil.copytree(tree, tmp_path / "t")
    assert [candidate.sample.id for candidate in listed()] == UPSTREAM["order"]
    assert {c.sample.id: c.sample.metadata.get("vector") for c in listed()}.items() >= UPSTREAM["vectors"].items()
    (tmp_path / "t/captions/test/0000005/0000005_2_rgb.txt").write_text("new")
    (tmp_path / "t/captions/test/0000000/0000000_1_rgb.txt").unlink()
    (tmp_path / "t/test/0000000/0000000_0_rgb.json").write_text('{"gsd": ')
    ids = [candidate.sample.id for candidate in listed(None)]
    assert "0000005/0000005_2_rgb" in ids and "0000000/0000000_1_rgb" not in ids
    assert "sidecar is broken" in listed()[0].problem


@slow
def test_wrong_roots_and_too_many_faults_are_refused_before_anything_starts(tree, monkeypatch):
    monkeypatch.setattr(Session, "provide", lambda *_: pytest.fail("it went on to fetch and build"))
    for root, captions, cause in (
        ("test", "captions/test", "<caption_root>/test/<sequence>"),
        ("captions", "captions", "<fmow_test_root>/<sequence>"),
        ("test", None, "--caption_root is required"),
        ("test", "captions", r"0000003_1_rgb \(its sidecar is broken: gsd is null"),
    ):
        with pytest.raises(runner.RunnerError, match=cause) as caught:
            runner.run("fmow", fmow_test_root=tree / root, caption_root=captions and tree / captions, backend="local")
        assert caught.value.exit_code == 2


@slow
def test_the_final_metrics_equal_upstreams(finished):
    folder, result = finished
    print(
        {name: f"{abs(value / UPSTREAM['metrics']['fp32'][name] - 1):.0e}" for name, value in values_of(result).items()}
    )
    assert values_of(result) == pytest.approx(UPSTREAM["metrics"]["fp32"], rel=1e-3)
    assert [row["image"] for row in rows_of(folder)] == [f"images/{id}.png" for id in UPSTREAM["scored"]]
    reasons = {drop["id"][8:]: drop["reason"] for drop in result["counts"]["dropped"]}
    assert list(reasons) == ["0000002_1_rgb", "0000003_1_rgb", "0000004_2_rgb"]
    assert all(
        word in reason for word, reason in zip(("image", "gsd is null", "caption"), reasons.values(), strict=True)
    )
    assert (result["counts"]["requested"], result["counts"]["scored"], result["extra"]["places"]) == (26, 23, 7)
    assert result["extra"]["ids_fingerprint"] == digest_bytes("\n".join(UPSTREAM["order"]).encode())[:12]
    assert [point["count"] for point in result["curve"]] == [14, 23]
    assert result["curve"][0]["metrics"]["ssim"] == pytest.approx(sum(row["ssim"] for row in rows_of(folder)[:14]) / 14)
    assert any("no coordinates: 22 of 23" in warning for warning in result["warnings"])


@slow
def test_intervals_are_grouped_by_place(finished):
    rows, ssim = rows_of(finished[0]), finished[1]["metrics"]["ssim"]
    assert ssim["ci95"] == pytest.approx(
        interval(ssim["value"], [r["ssim"] for r in rows], [r["id"][:7] for r in rows])
    )


@slow
def test_the_noise_group_moves_the_images_and_the_compute_batch_does_not(finished, typed, cli, tmp_path):
    first = [row["ssim"] for row in rows_of(finished[0])[:8]]
    for name, flag in (("compute", "--batch-size=3"), ("noise", "--batch_size=3")):
        said = cli(*typed, "--num_samples=8", "--metrics=ssim", "--backend=local", flag, f"--output_dir={name}").stderr
        assert ("which gives other images" in said) == (name == "noise")
    assert [row["ssim"] for row in rows_of(tmp_path / "compute")] == pytest.approx(first, abs=1e-4)
    assert [row["ssim"] for row in rows_of(tmp_path / "noise")] != pytest.approx(first, abs=1e-3)


@slow
def test_finished_images_need_no_captions_and_known_references_no_preparing(finished, tree, tmp_path, monkeypatch):
    (tmp_path / "ids.txt").write_text("\n".join(UPSTREAM["scored"]))
    monkeypatch.setattr("runner.scoring.rasters._run_stage", lambda *_: pytest.fail("references were prepared again"))
    paths = {"fmow_test_root": tree / "test", "ids": tmp_path / "ids.txt", "images": finished[0] / "images"}
    result = runner.run("fmow", output=tmp_path / "run", size=64, metrics="ssim", **paths)
    assert result.metrics["ssim"].value == pytest.approx(finished[1]["metrics"]["ssim"]["value"])


@slow
def test_another_generator_runs_under_the_same_protocol(cli, tree, tiny_generators):
    roots = ["--fmow_test_root", tree / "test", "--caption_root", tree / "captions"]
    options = ["--samples=3", "--steps=2", "--size=32", "--dtype=fp32", "--metrics=ssim", "--backend=local"]
    result = cli.json("run", "--task=fmow", "--model", tiny_generators / "sd15", *roots, *options)
    assert (result["protocol"]["sampler"]["generator"], result["counts"]["scored"]) == ("StableDiffusionPipeline", 3)
    assert str(tree) not in json.dumps(result)


@slow
def test_published_rows_appear_only_where_settings_and_weights_match(finished, tree, scorer_assets, monkeypatch):
    assert [row["values"] for row in finished[1]["published"]] == [None] * 3
    assets = [option.removeprefix("--asset=") for option in scorer_assets]
    with closing(Store()) as store:
        roots = {"fmow_test_root": tree / "test", "caption_root": tree / "captions"}
        job = new_job(store, "fmow", roots | {"asset": assets, "max_dropped": 1, "backend": "local"})
        facts = job.facts | {"samples": 10000}
        monkeypatch.setattr(type(job), "facts", facts)
        released, paper, real = (row.values for row in published_rows(job, {}, read_evaluation(finished[0])))
    # Of the scorers, only SSIM has no stand-in weights.
    assert (released, paper, real) == ({"ssim": 0.1564}, {"ssim": 0.16}, {"ssim": 0.2138})


@slow
def test_score_reads_geotiffs_through_the_geo_stage(cli, tree, backend, tmp_path):
    picture_folder(tmp_path / "real", [0], 32)
    shutil.copy(tree / "test/0000001/0000001_2_rgb.tif", tmp_path / "real/001.tif")
    command = ["score", "real", "real", "--metrics=ssim", f"--backend={backend}"]
    assert "--bands" in cli(*command, "--stretch=percentile", expect=2).stderr
    result = cli.json(*command, "--stretch=percentile", "--bands=3,2,1")
    assert (result["metrics"]["ssim"]["value"], result["counts"]["converted"]) == (pytest.approx(1), {"stretch": 2})


@slow
def test_publish_checks_the_checkpoint_and_uploads_it_with_a_measured_card(
    cli, hub, finished, tiny_generators, tmp_path
):
    weights = tiny_generators / "flowsat/checkpoint/model_0.pt"
    command = ["assets", "publish", "--repo-id=lab/sat", "--pretrained-sana", tiny_generators / "flowsat/base"]
    measured = [*command, "--checkpoint", weights.parent, "--result", finished[0]]
    assert cli.json(*measured, "--dry-run")["sha256"] == digest_file(weights)
    card = (tmp_path / "MODEL_CARD.md").read_text()
    assert f"{finished[1]['metrics']['fid']['value']:.4g}" in card and "too few samples" in card
    assert hub.heads == {}
    cli(*measured, HF_TOKEN="hf_for_the_mock", HF_HUB_DISABLE_XET=1)
    assert hub.commits[hub.heads["lab/sat"]] == {"README.md": card.encode(), "model_0.pt": weights.read_bytes()}
    other = tiny_generators / "sana/transformer/diffusion_pytorch_model.safetensors"
    assert "not measured on" in cli(*command, "--checkpoint", other, "--result", finished[0], expect=3).stderr
    assert "missing: metadata_embed" in cli(*command, "--checkpoint", other, expect=3).stderr
