"""The parts of the sequence stages that need only NumPy: readers, windows and metrics."""

import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from runner.contract.errors import InputError
from runner.contract.measurements import tensor_digest
from tasks.sequences import molecule_windows
from tasks.sequences.files import text_files
from tasks.sequences.forecast_windows import forecast_window, long_enough, mase_scale, season_of
from tasks.sequences.metrics import forecast_metrics, molecule_metrics
from tasks.sequences.trajectories import read_trajectories, read_xyz
from tasks.sequences.tsf import read_tsf
from tests.genode.study import made_up_trajectories, made_up_tsf, numbered, write_processed, xyz_text
from tests.vectors import cases

HEADER = "@attribute series_name string\n@data\n"
NUMBERS = st.floats(-1e3, 1e3, width=32)


@pytest.mark.parametrize(("given", "expected"), cases("forecast_windows"))
def test_forecast_windows_are_bit_exact(given, expected):
    frequency, series = read_tsf("vector", numbered(given["tsf"]))
    sizes = given["history_len"], given["horizon"]
    for one, wanted in zip(long_enough(series, *sizes), expected, strict=True):
        window = forecast_window(one, *sizes, given["time_feature_mode"], season_of(frequency))
        assert (window.id, window.start) == (wanted["series_id"], wanted["target_t"])
        assert (window.mean, window.deviation, window.mase_scale) == (
            wanted["mean"],
            wanted["std"],
            wanted["mase_scale"],
        )
        assert (window.history.tolist(), window.target.tolist()) == (wanted["history"], wanted["target_normalized"])
        assert tensor_digest(window.target) == wanted["target_sha256"]


@pytest.mark.parametrize(("given", "expected"), cases("crps_mase"))
def test_crps_and_mase(given, expected):
    scale = mase_scale(np.float32(given["train_prefix"]), given["seasonal_period"])
    found = forecast_metrics(np.float32(given["samples"]), np.float32(given["target"]), scale)
    assert found | {"mase_scale": scale} == pytest.approx(expected, abs=1e-12, rel=0)


@given(arrays(np.float32, st.integers(1, 8), elements=NUMBERS), NUMBERS)
def test_crps_is_the_integral_of_the_squared_gap_between_distributions(members, truth):
    knots = np.sort(np.append(members, truth).astype(np.float64))
    gaps = (members[:, None] <= knots[:-1]).mean(axis=0) - (truth <= knots[:-1])
    found = forecast_metrics(members[:, None], np.float32([truth]), 1)["crps"]
    assert found == pytest.approx(gaps**2 @ np.diff(knots), abs=1e-9)


@pytest.mark.parametrize(("given", "expected"), cases("molecule_window"))
def test_molecule_window(given, expected):
    seen = given["history_len"]
    frames = molecule_windows.aligned(np.float32(given["window"]), seen, np.float32(given["reference_coords"]))
    features = molecule_windows.frame_features(frames[:seen], molecule_windows.atom_constants(given["atom_symbols"]))
    np.testing.assert_allclose(frames[seen:], expected["future_coords"], atol=1e-6, rtol=0)
    np.testing.assert_allclose(features, expected["context_features"], atol=1e-6, rtol=0)
    assert [molecule_windows.step_seed(given["member_seed"], step) for step in range(3)] == expected["step_seeds"]


@pytest.mark.parametrize(("given", "expected"), cases("molecule_metrics"))
def test_molecule_metrics(given, expected):
    found = molecule_metrics(*(np.float32(given[name]) for name in ("rollouts", "future", "history")))
    assert found == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 1000))
def test_alignment_undoes_any_rigid_motion(seed):
    frames, random = made_up_trajectories(1, 5, 6)[0], np.random.default_rng(seed)
    turn = np.linalg.qr(random.normal(size=(3, 3)))[0]
    moved = np.float32(frames @ (turn * np.linalg.det(turn)) + random.normal(size=3))
    np.testing.assert_allclose(*(molecule_windows.aligned(one, 3, frames[0]) for one in (frames, moved)), atol=1e-5)


def test_the_feature_map_takes_the_first_triangle_that_is_one():
    points = np.float32([[0, 0, 0], [1, 0, 0], [2, 0, 0], [0, 2, 0]])
    found = molecule_windows.feature_map(points)
    assert (found["anchor_triangle"], found["length_scale"]) == ([0, 1, 3], pytest.approx((23 / 6) ** 0.5))
    with pytest.raises(InputError, match="one line"):
        molecule_windows.feature_map(points[:3])


@given(st.lists(st.none() | NUMBERS, min_size=1, max_size=20).filter(lambda values: set(values) != {None}))
def test_tsf_keeps_known_values_and_fills_gaps_between_them(values):
    line = "T:" + ",".join("?" if value is None else repr(value) for value in values)
    [series] = read_tsf("made", numbered(HEADER + line))[1]
    known = [value for value in values if value is not None]
    assert [found for found, value in zip(series.values, values, strict=True) if value is not None] == known
    assert (series.values.min(), series.values.max()) == (min(known), max(known))


def test_a_series_without_a_name_is_called_after_its_line():
    assert read_tsf("made", numbered("@data\n\n1,,3"))[1][0].id == "series_3"


@pytest.mark.parametrize(
    ("name", "frequency", "count", "lengths"),
    [("sample.tsf", "weekly", 299, (156, 156)), ("m1_yearly_dataset.tsf", "yearly", 181, (15, 58))],
)
def test_monash_files_read_as_they_are(shared_files, tmp_path, name, frequency, count, lengths):
    with zipfile.ZipFile(tmp_path / "dataset.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(shared_files / "tsf" / name, name)
    found, series = read_tsf(*next(text_files(tmp_path, ".tsf")))
    sizes = [len(one.values) for one in series]
    assert (found, len(series), (min(sizes), max(sizes))) == (frequency, count, lengths)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_tsf_from_windows(tmp_path, encoding):
    (tmp_path / "data.txt").write_bytes(f"# 111–153\n{made_up_tsf(2)}".replace("\n", "\r\n").encode(encoding))
    assert [one.id for one in read_tsf(*next(text_files(tmp_path, ".tsf")))[1]] == ["T0", "T1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "no @data line"),
        (HEADER + "1,2", "line 3: It has 0 attribute values"),
        (HEADER + "T:1;2", "line 3: .*'1;2'"),
        (HEADER + "T:?,?", "line 3: The series has no values"),
        (HEADER + "T:1e99", "line 3: .*beyond float32"),
    ],
)
def test_bad_tsf(text, message):
    with pytest.raises(InputError, match=message):
        read_tsf("made", numbered(text))


@given(arrays(np.float32, st.tuples(st.integers(1, 4), st.just(3), st.just(3)), elements=NUMBERS))
def test_xyz_round_trip(frames):
    trajectory = read_xyz("made", numbered(xyz_text(frames, ["CL", "h", "H"])))
    assert trajectory.symbols == ("Cl", "H", "H") and np.array_equal(trajectory.frames, frames)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no frames"),
        ("2\n\nH 0 0 0", "line 1: it declares 2 atoms and has 1"),
        ("1\n\nH 0 0", "line 1"),
        ("1\n\nH 0 0 0\n1\n\nO 0 0 0", "line 4: its atoms differ"),
    ],
)
def test_bad_xyz(text, message):
    with pytest.raises(InputError, match=message):
        read_xyz("made", numbered(text))


def test_a_processed_folder_gives_its_validation_trajectories(tmp_path):
    write_processed(tmp_path, made := made_up_trajectories(), held_out=6)
    found = read_trajectories(tmp_path, {"stratum": "Water"})
    assert [one.id for one in found] == ["6", "7"] and np.array_equal(found[1].frames, made[7])
    for field in ("dataset_key", "stratum"):
        with pytest.raises(InputError, match=f"has the {field}"):
            read_trajectories(tmp_path, {field: "other"})
    (tmp_path / "molecule_3d_metadata.json").write_text(json.dumps({"split_trajectory_ids": {"val": [9]}}))
    with pytest.raises(InputError, match="names trajectory 9"):
        read_trajectories(tmp_path, {})


def test_other_refusals():
    with pytest.raises(InputError, match="atom_symbols holds 'Fe'"):
        molecule_windows.atom_constants(["H", "Fe"])
    with pytest.raises(InputError, match="frequency is None"):
        season_of(None)
    with pytest.raises(InputError, match=r"needs series of 90 values .* the longest has 80"):
        long_enough(read_tsf("made", numbered(made_up_tsf()))[1], 60, 10)


def test_a_hidden_folder_in_a_zip_adds_no_trajectory(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for name in ("a.xyz", ".ipynb_checkpoints/a-checkpoint.xyz"):
            archive.writestr(name, "1\n\nH 0 0 0\n")
    assert [name for name, _ in text_files(tmp_path, ".xyz")] == ["a.xyz"]
