"""Batches, workers, the cache and the guards, on the small CLIP."""

import contextlib
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from runner.contract.errors import InputError, IntegrityError
from runner.contract.messages import Shard
from tasks import extract
from tasks.data.loading import Loader
from tasks.extraction.tables import Table
from tasks.metrics.clip import ClipImage
from tasks.stage import Cache
from tests.pictures import picture, picture_folder
from tests.scorer.scoring import TABLES, assets_in, entry, listed, run_score

METRICS = ["fd_clip", "kid_clip", "ssim"]


@pytest.fixture
def sets(tmp_path):
    for name, seeds in (("a", range(40)), ("b", range(100, 140))):
        picture_folder(tmp_path / name, seeds)
        picture(seeds[0], 96, 48).save(tmp_path / name / "007.png")
    return tmp_path / "a", tmp_path / "b"


@pytest.fixture
def score(make_stage, stand_ins, sets):
    def run(names=METRICS, generated=None, **settings):
        return run_score(
            make_stage, assets_in(stand_ins), names, generated or listed(sets[0]), listed(sets[1]), **settings
        )

    return run


@pytest.fixture
def decodes(monkeypatch):
    names, load = [], Loader.load
    monkeypatch.setattr(Loader, "load", lambda self, jobs: load(self, (names.append(j.name) or j for j in jobs)))
    return names


def values(outputs):
    return {name: metric.value for name, metric in outputs.metrics.items()}


def packs(tmp_path):
    return list(tmp_path.glob("output/new-cache/*/*.npz"))


def test_batch_size_and_workers_move_nothing(score, tmp_path):
    results = []
    for batch_size, workers in ((1, 1), (7, 3), (64, 2)):
        results.append(values(score(batch_size=batch_size, workers=workers)))
        for pack in packs(tmp_path):
            pack.unlink()
    assert results[1] == pytest.approx(results[0], rel=1e-4)
    assert results[2] == pytest.approx(results[0], rel=1e-4)


def test_each_image_is_decoded_once_and_then_only_if_it_changes(score, sets, decodes):
    first = score()
    assert len(decodes) == len(set(decodes)) == 80
    decodes.clear()
    assert score() == first
    assert decodes == []
    picture(999).save(sets[0] / "003.png")
    assert values(score())["fd_clip"] != values(first)["fd_clip"]
    assert decodes == ["generated image 003", "reference image 003"]


def test_a_damaged_pack_is_computed_again(score, tmp_path):
    first = score()
    for index, pack in enumerate(packs(tmp_path)):
        data = bytearray(pack.read_bytes())
        data[len(data) * 2 // 3] ^= 255
        pack.write_bytes(data[: len(data) // 2] if index % 2 else data)
    assert score() == first


@pytest.fixture
def batches(monkeypatch):
    seen, call = [], ClipImage.__call__
    monkeypatch.setattr(
        ClipImage, "__call__", lambda self, items: seen.append([i.id for i in items]) or call(self, items)
    )
    return seen


@pytest.mark.parametrize("torn_bytes", [0, 3, 500])
def test_a_stopped_pass_goes_on_with_the_next_batch(score, batches, tmp_path, monkeypatch, torn_bytes):
    expected, unbroken = score(batch_size=6), batches.copy()
    for pack in packs(tmp_path):
        pack.unlink()
    batches.clear()
    call = ClipImage.__call__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ClipImage, "__call__", lambda self, items: 1 / 0 if len(batches) == 5 else call(self, items))
        score(batch_size=6)
    for journal in tmp_path.glob("output/new-cache/*/*.journal"):
        os.truncate(journal, journal.stat().st_size - torn_bytes)
    batches.clear()
    assert score(batch_size=6) == expected
    assert batches == unbroken[4 if torn_bytes else 5 :]


def test_shards_have_the_batches_of_one_process_and_leave_it_none(score, batches, tmp_path, monkeypatch):
    expected, unsharded = score(), batches.copy()
    for pack in packs(tmp_path):
        pack.unlink()
    batches.clear()
    with monkeypatch.context() as patch:
        patch.setattr("tasks.score.run", extract.run)
        for index in (2, 0, 1):
            before = len(batches)
            score(shard=Shard(index=index, count=3))
            assert 0 < len(batches) - before < len(unsharded) / 2
    assert score() == expected
    assert sorted(batches) == sorted(unsharded)


@given(st.data())
def test_no_flipped_bit_in_a_pack_or_journal_gives_a_wrong_row(tmp_path_factory, data):
    with contextlib.chdir(tmp_path_factory.mktemp("flips")):
        keys, rows = [bytes([n + 1]) * 16 for n in range(4)], np.arange(12, dtype=np.float32).reshape(4, 3)
        table = Table(Cache(), "group", keys)
        for part in (slice(2), slice(2, 4)):
            table.add(keys[part], {"values": rows[part], "truncated": np.ones(2, bool)})
        if data.draw(st.booleans()):
            table.save()
        [entry] = Cache().entries("group")
        content = bytearray(entry.read_bytes())
        content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
        entry.write_bytes(content)
        read = Table(Cache(), "group", keys)
    if read.filled.any():
        assert (read.columns["values"][read.filled] == rows[read.filled]).all()
        assert read.columns["truncated"][read.filled].all()


def test_precision_and_recall_together_equal_each_alone(score, monkeypatch):
    for name in ("precision", "recall"):
        monkeypatch.setitem(TABLES["metrics"], name, entry("metrics", name) | {"extractors": ["clip-b32"]})
    together = score(["precision", "recall"], curve_at=[9])
    for name in ("precision", "recall"):
        alone = score([name], curve_at=[9])
        assert (alone.metrics[name], alone.curve[9][name]) == (together.metrics[name], together.curve[9][name])
    assert len({*values(together).values(), *together.curve[9].values()}) > 1


def test_a_device_too_small_for_the_batch_gets_smaller_ones(score, tmp_path, monkeypatch):
    expected, call = values(score(["fd_clip"])), ClipImage.__call__
    for pack in packs(tmp_path):
        pack.unlink()

    def cramped(self, items):
        if len(items) > 3:
            raise torch.OutOfMemoryError
        return call(self, items)

    monkeypatch.setattr(ClipImage, "__call__", cramped)
    assert values(score(["fd_clip"], batch_size=32)) == pytest.approx(expected, rel=1e-4)


def test_an_unreadable_image_is_dropped_by_id_up_to_the_limit(score, sets):
    (sets[0] / "005.png").write_bytes((sets[0] / "005.png").read_bytes()[:200])
    with pytest.raises(InputError, match=r"005 \(.*truncated"):
        score()
    outputs = score(max_dropped=0.05)
    assert [drop.id for drop in outputs.sides["generated"].dropped] == ["005"]
    assert outputs.metrics["ssim"].per_sample[5] is None
    without = [sample for sample in listed(sets[0]) if sample.id != "005"]
    assert values(outputs) == values(score(generated=without))


def test_blank_images_are_refused_from_the_cache_too(score, sets):
    Image.new("RGB", (32, 32)).save(sets[0] / "001.png")
    assert score(max_blank=1).sides["generated"].blank == ["001"]
    with pytest.raises(IntegrityError, match="single colour: 001"):
        score()


def test_pairs_of_different_sizes_are_named(score, sets):
    picture(0, 40).save(sets[0] / "002.png")
    with pytest.raises(InputError, match="002 is 40×40 and its reference is 32×32"):
        score()


def test_several_seeds_are_averaged_and_not_pooled(score, sets):
    samples = listed(sets[0])
    halves = [values(score(["fd_clip"], samples[start::2]))["fd_clip"] for start in (0, 1)]
    seeded = [replace(sample, group=str(index // 2), repeat=index % 2) for index, sample in enumerate(samples)]
    assert values(score(["fd_clip"], seeded))["fd_clip"] == pytest.approx(sum(halves) / 2)


def test_curve_and_categories_come_from_the_same_pass(score, sets, decodes):
    samples = [replace(s, metadata={"category": "xy"[i >= 10]}) for i, s in enumerate(listed(sets[0]))]
    outputs = score(generated=samples, curve_at=[5, 20])
    assert len(decodes) == 80
    assert outputs.curve[5]["fd_clip"] > outputs.curve[20]["fd_clip"] > outputs.metrics["fd_clip"].value
    assert outputs.categories["x"] == {"ssim": pytest.approx(sum(outputs.metrics["ssim"].per_sample[:10]) / 10)}
