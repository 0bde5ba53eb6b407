import hashlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.contract.files import atomic
from runner.contract.samples import Content, Sample, read_samples, write_samples
from runner.digests import digest_json, sample_seed
from runner.scoring.intervals import interval
from tests.schemas import FOLDER, schemas

contents = st.builds(Content, st.text(), st.text(), shape=st.none() | st.tuples(st.integers(1, 9), st.integers(1, 9)))
samples = st.builds(
    Sample, st.text(), st.none() | st.text(), st.none() | st.integers(0, 2**63), content=st.none() | contents
)


@given(st.lists(samples, max_size=4))
def test_sample_lists_come_back_whole(tmp_path_factory, listed):
    write_samples(path := tmp_path_factory.getbasetemp() / "samples.jsonl", listed)
    assert read_samples(path) == listed


@given(st.dictionaries(st.text(), st.integers() | st.text()))
def test_a_digest_ignores_the_order_of_keys_and_nothing_else(value):
    assert digest_json(value) == digest_json(dict(reversed(value.items())))
    assert digest_json(value) != digest_json(value | {"": None})


def test_the_seed_recipe_is_the_documented_one():
    assert sample_seed(3, "cat") == int(hashlib.sha256(b'[3,"cat"]').hexdigest()[:13], 16)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "file") as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_the_published_schemas_are_current():
    assert {path.stem: json.loads(path.read_text()) for path in FOLDER.glob("*.json")} == schemas()


def test_an_interval_is_students_and_treats_a_group_as_one_unit():
    from scipy import stats

    values = np.random.default_rng(0).normal(size=9).tolist()
    expected = stats.t.interval(0.95, 8, np.mean(values), stats.sem(values))
    assert interval(np.mean(values), [*values, None], list("abcdefghij")) == pytest.approx(expected)
    assert interval(np.mean(values), values * 3, list("abcdefghi") * 3) == pytest.approx(expected)
    assert interval(1, [1, 2], ["a", "a"]) is None
