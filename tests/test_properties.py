"""Seeded properties of the digests, the contract, the set readers and the clocks' files."""

import hashlib
import json
import tempfile
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from runner.clocks import load_clock
from runner.clocks.reference import NAMES
from runner.contract.errors import ERRORS, InputError
from runner.contract.messages import Failure, MountedAsset, Request, Result
from runner.digests import digest_bytes, digest_file, digest_json, sample_seed
from runner.sets import open_set
from runner.sets.prompts import read_prompts
from runner.store import Store
from tests.test_sets import archive_of, folder_of, read_as_a_stage

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)
tables = st.dictionaries(st.text(), values, max_size=3)
mounted = st.builds(MountedAsset, folder=st.text(), digest=st.text())
failures = st.builds(Failure, kind=st.sampled_from(sorted(ERRORS)), cause=st.text(), remedy=st.text())
names = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "cats/", "é è/deep/"]),
    st.text("ab1 ü_", min_size=1, max_size=3),
    st.sampled_from([".png", ".jpg", ".WEBP"]),
)
# One file at the top, since an archive's single top folder is left out of its ids.
image_files = st.dictionaries(names, st.binary(min_size=1, max_size=300), max_size=6).map({"top.png": b"1"}.__or__)


@pytest.fixture(scope="module")
def new_folder(tmp_path_factory):
    parent = tmp_path_factory.mktemp("examples")
    return lambda: Path(tempfile.mkdtemp(dir=parent))


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUNNER_HOME", str(tmp_path_factory.mktemp("home")))
        with closing(Store()) as store:
            yield lambda path: open_set(store, path)


@given(st.binary(max_size=64), st.sampled_from([1, 1 << 12, (1 << 13) + 1]))
def test_a_files_digest_is_the_sha256_of_its_bytes_across_blocks(new_folder, piece, repeats):
    (path := new_folder() / "file").write_bytes(data := piece * repeats)
    assert digest_file(path) == digest_bytes(data) == hashlib.sha256(data).hexdigest()


@given(values)
def test_a_digest_survives_being_stored_as_json(value):
    assert digest_json(json.loads(json.dumps(value, indent=2, ensure_ascii=False))) == digest_json(value)


@given(st.sets(st.tuples(st.integers(0, 12), st.text("012,", max_size=2))))
def test_each_seed_and_id_has_a_seed_of_its_own_that_a_float_holds(pairs):
    assert len({int(float(sample_seed(*pair))) for pair in pairs}) == len(pairs)
    assert all(float(seed) == seed >= 0 for seed in (sample_seed(*pair) for pair in pairs))


@given(
    st.builds(Request, entry=st.text(), settings=tables, assets=st.dictionaries(st.text(), mounted, max_size=2))
    | st.builds(Result, outputs=tables, failure=st.none() | failures)
)
def test_a_message_comes_back_whole_and_refuses_another_format_or_field(message):
    written = json.loads(message.model_dump_json())
    assert message.model_validate_json(json.dumps(written)) == message
    for change in ({"format": 2}, {"surprise": 1}):
        with pytest.raises(ValueError, match=next(iter(change))):
            message.model_validate(written | change)


@given(image_files, st.sampled_from(["set.zip", "set.tar", "set.tar.gz"]))
def test_an_archive_in_any_order_is_the_same_set_as_its_folder(new_folder, listed, files, name):
    folder = listed(folder_of(new_folder() / "set", files))
    archive = listed(archive_of(new_folder() / name, dict(reversed(files.items()))))
    assert archive.digest == folder.digest
    assert sorted(read_as_a_stage(archive)) == sorted(read_as_a_stage(folder)) == sorted(files.values())


@given(
    arrays.arrays(np.uint8, st.tuples(st.integers(1, 3), st.integers(5, 7), st.integers(5, 7), st.just(3))),
    st.booleans(),
    st.sampled_from("CF"),
    st.sampled_from([np.save, np.savez, np.savez_compressed]),
)
def test_an_array_gives_its_images_in_any_layout(new_folder, listed, images, is_planar, order, save):
    path = new_folder() / ("set.npy" if save is np.save else "set.npz")
    save(path, np.asarray(np.moveaxis(images, -1, 1) if is_planar else images, order=order))
    assert np.array_equal(read_as_a_stage(listed(path)), images)


@given(image_files, st.sampled_from(["set.zip", "set.tar.gz"]), st.floats(0, 0.99))
def test_an_archive_that_is_cut_short_is_refused_or_whole(new_folder, listed, files, name, share):
    data = (path := archive_of(new_folder() / name, files)).read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    try:
        assert sorted(read_as_a_stage(listed(path))) == sorted(files.values())
    except InputError as error:
        assert name in error.cause


@given(
    st.text('ab,;"\n\t{}[]:1 ', max_size=20).map("prompt,id\n".__add__) | values.map(json.dumps),
    st.sampled_from(["csv", "json", "jsonl", "txt"]),
)
def test_any_prompt_file_is_read_or_refused_with_a_cause(new_folder, text, suffix):
    (path := new_folder() / f"prompts.{suffix}").write_text(text)
    try:
        ids = [sample.id for sample in read_prompts(path).samples]
    except InputError as error:
        assert path.name in error.cause
    else:
        assert 0 < len(ids) == len(set(ids))


@given(st.sampled_from(sorted(NAMES)), st.sampled_from([2, 4, 5, 8, 20]), st.sampled_from(["\n", ", ", ";", None]))
def test_a_named_clock_rises_from_0_to_1_and_comes_back_from_its_file(new_folder, name, steps, separator):
    clock = load_clock(name, steps)
    grid = clock["time_grid"]
    assert (grid[0], grid[-1], len(grid)) == (0, 1, steps + 1) and all(a < b for a, b in pairwise(grid))
    text = separator.join(map(repr, clock["density_mass"])) if separator else json.dumps(clock)
    (path := new_folder() / "clock").write_text(text)
    assert load_clock(path, steps) == clock
