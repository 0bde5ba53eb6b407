import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.clocks import clock_from_mass, load_clock, open_densities, time_grid
from runner.clocks.density import density_identity, density_to_grid, grid_to_density
from runner.clocks.reference import NAMES, source_grid
from runner.clocks.solvers import canonical_solver, step_count
from runner.contract.errors import InputError
from tests.vectors import cases

RAMP = (np.arange(1, 65) / 2080).tolist()
FLAT = [1 / 64] * 64


@pytest.mark.parametrize(("given", "expected"), cases("density_to_grid"))
def test_density_to_grid_is_bit_exact(given, expected):
    arguments = given["density_mass"], given["solver"], given["nfe"]
    if expected.get("refused"):
        with pytest.raises(InputError, match=r"density_mass|nfe"):
            clock_from_mass(*arguments)
    else:
        assert clock_from_mass(*arguments)["time_grid"] == expected["time_grid"]
        assert density_identity(given["density_mass"]) == expected["density_identity"]


@pytest.mark.parametrize(("given", "expected"), cases("reference_clocks"))
def test_named_clocks(given, expected):
    clock = load_clock(given["key"], given["nfe"], given["solver"])
    assert source_grid(given["key"], given["nfe"]) == pytest.approx(expected["source_grid"], abs=1e-12)
    assert clock["time_grid"] == pytest.approx(expected["time_grid"], abs=1e-12)
    if "density_mass" in expected:
        assert clock["density_mass"] == pytest.approx(expected["density_mass"], abs=1e-12)
    if not given["key"].startswith(("late_p", "flowts")):  # The last bit of a power depends on the CPU.
        assert density_identity(clock["density_mass"]) == expected["density_identity"]


def test_the_pool_keeps_its_order():
    assert list(NAMES) == [given["key"] for given, _ in cases("reference_clocks")][:25]


@pytest.mark.parametrize("steps", [2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20])
@pytest.mark.parametrize("name", ["ots_vp_linear_native", "ots_vp_linear_log_sigma"])
def test_every_ots_table_has_a_node_for_each_step(name, steps):
    assert len(source_grid(name, steps)) == steps + 1


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(0, 1), min_size=64, max_size=64).filter(lambda m: sum(m) > 1e-6), st.integers(1, 200))
def test_each_step_covers_an_equal_share_of_the_mass(weights, steps):
    mass = np.array(weights) / sum(weights)
    grid = density_to_grid(mass, steps)
    covered = np.interp(grid, np.linspace(0, 1, 65), np.concatenate([[0], np.cumsum(mass)]))
    assert (grid[0], grid[-1]) == (0, 1) and (np.diff(grid) > 0).all()
    assert covered == pytest.approx(np.linspace(0, 1, steps + 1), abs=1e-7)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.sets(st.integers(1, 63), max_size=20))
def test_a_grid_on_bin_edges_survives_the_round_trip(edges):
    grid = np.array([0, *sorted(edges), 64]) / 64
    assert density_to_grid(grid_to_density(grid), len(grid) - 1) == pytest.approx(grid, abs=1e-6)


def test_solver_aliases_and_steps():
    names = [canonical_solver(name) for name in (" DPM++ ", "heun/rk2", "Midpoint RK2")]
    assert names == ["dpmpp2m", "heun", "midpoint_rk2"]
    assert [step_count(name, 8) for name in names] == [8, 4, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ots_vp_linear_native", 9), "no table for 9 steps"),
        (("uniform", 5, "heun"), "nfe cannot be 5"),
        (("uniform", 0), "nfe cannot be 0"),
        (("uniform", 4, "rk4"), "no solver 'rk4'"),
        (("late", 4), "no clock or density file 'late'"),
        (("late_p_8", 500), "coincide"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(InputError, match=message):
        time_grid(*arguments)


def test_nodes_that_coincide_in_float32_are_refused():
    with pytest.raises(InputError, match="coincide in float32"):
        density_to_grid(np.eye(64)[63], 400_000)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RAMP),
        json.dumps({"density_mass": RAMP}, indent=2),
        "# a ramp\r\n" + "\r\n".join(map(str, RAMP)),
        ";".join(map(str, RAMP)),
    ],
    ids=["list", "object", "column", "row"],
)
def test_density_files_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "clock.txt").write_bytes(text.encode(encoding))
    assert load_clock(tmp_path / "clock.txt", 4)["density_mass"] == RAMP


def test_npy_density(tmp_path):
    np.save(tmp_path / "clock.npy", [RAMP])
    assert load_clock(tmp_path / "clock.npy", 4)["density_mass"] == RAMP


def test_the_most_specific_entry_wins_and_none_is_substituted(tmp_path):
    entries = [{"nfe": 4, "density_mass": FLAT}, {"context_id": "a", "density_mass": RAMP}]
    (tmp_path / "clocks.jsonl").write_text("\n".join(map(json.dumps, entries)))
    densities = open_densities(tmp_path / "clocks.jsonl")
    assert [densities.mass("euler", 4, context).tolist() for context in "ab"] == [RAMP, FLAT]
    with pytest.raises(InputError, match="nfe 8 and context_id 'b'"):
        densities.mass("euler", 8, "b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has 0 values"),
        ("mass\n1", "'mass'"),
        (json.dumps([1] * 64), "sums to 64"),
        (json.dumps([-1, 2] + [0] * 62), r"density_mass\[0\] is -1"),
        (json.dumps([[1], [1, 2]]), "not a list of numbers"),
        (json.dumps([{"density_mass": FLAT}] * 2), "entry 2: An earlier entry"),
        (json.dumps({"density_mass": FLAT, "nfe": "4"}), "nfe cannot be '4'"),
        (json.dumps({"time_grid": [0, 1]}), "no density_mass"),
    ],
    ids=range(8),
)
def test_bad_density_files(tmp_path, text, message):
    (tmp_path / "clock.json").write_text(text)
    with pytest.raises(InputError, match=message):
        time_grid(tmp_path / "clock.json", 4)
