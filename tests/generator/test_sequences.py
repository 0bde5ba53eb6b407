"""The sequence backbone and its two stages, on random weights."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from runner.contract.errors import InputError, IntegrityError, RunnerError
from runner.contract.measurements import Measurement, tensor_digest
from tasks import measure
from tasks.frozen import Frozen, module_fingerprint
from tasks.sequences import forecasts, molecules
from tasks.sequences.backbones import Adapter, Checkpoint
from tasks.sequences.molecule_windows import feature_map
from tests.command import ROOT
from tests.generator.sequence_models import forecast_cfg, molecule_cfg, molecule_examples, save, untrained
from tests.genode.study import made_up_trajectories, made_up_tsf, write_processed
from tests.vectors import cases

CPU = torch.device("cpu")
GRID = [0, 0.3, 1]
EXAMPLE = ROOT / "examples/my_forecaster.py"


@pytest.fixture(autouse=True)
def torch_settings_restored():
    with torch.no_grad():
        yield
    torch.backends.mha.set_fastpath_enabled(True)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("given", "expected"), cases("otflow_tiny"))
def test_otflow(given, expected, fused, tmp_path):
    state = {key: torch.tensor(values) for key, values in given["model_state"].items()}
    torch.save({"cfg": given["cfg"], "model_state": state}, tmp_path / "tiny.pt")
    backbone, history = Checkpoint(tmp_path / "tiny.pt", CPU, fused=fused), torch.tensor([given["history"]])
    assert module_fingerprint(backbone.model) == expected["module_fingerprint"]
    assert backbone.context(history)[0].tolist() == pytest.approx(expected["context"], abs=1e-5)
    velocities = [backbone.field(history, 1)(torch.tensor([given["x"]]), u)[0] for u in given["times"]]
    np.testing.assert_allclose(torch.stack(velocities), expected["velocity"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("given", "expected"), cases("state_fingerprint"))
def test_module_fingerprint(given, expected):
    state = {
        entry["key"]: torch.tensor(entry["values"], dtype=getattr(torch, entry["dtype"][6:])).reshape(entry["shape"])
        for entry in given
    }
    wrapper = SimpleNamespace(rm=SimpleNamespace(state_dict=lambda: state))
    assert module_fingerprint(wrapper) == expected["module_fingerprint"]


@pytest.mark.parametrize(("given", "expected"), cases("clock_identity"))
def test_the_clock_seed_gives_genodes_draws(given, expected):
    normals = torch.randn(63, generator=torch.Generator().manual_seed(expected["rng_seed"]))
    assert normals[:4].tolist() == pytest.approx(expected["first_4_of_63_torch_cpu_normals"], abs=1e-6)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: model.train(), "training mode"),
        (lambda model: model.requires_grad_(), "gradients"),
        (lambda model: setattr(model.bias, "grad", torch.zeros(1)), "gradients"),
        (lambda model: model.bias.data.add_(1), "weights changed"),
    ],
)
def test_a_model_that_is_not_frozen(spoil, message):
    frozen = Frozen({"main": (model := torch.nn.Linear(1, 1).eval().requires_grad_(False))})
    frozen.verify()
    spoil(model)
    with pytest.raises(IntegrityError, match=f"backbone 'main' is not frozen: .*{message}"):
        frozen.verify()


@pytest.mark.parametrize(
    ("key", "value"),
    [("ctx_encoder", "lstm"), ("fu_net_type", "resmlp"), ("use_res_mlp", False), ("cond_dim", 4), ("hidden_dim", 0)],
)
def test_other_architectures_are_refused_by_name(tmp_path, key, value):
    network, cfg = untrained(forecast_cfg()), forecast_cfg()
    cfg["model"][key] = value
    with pytest.raises(InputError, match=f"{key} {value!r}"):
        Checkpoint(save(tmp_path / "model.pt", cfg, network), CPU, fused=False)


def test_broken_checkpoints(tmp_path):
    state = untrained(forecast_cfg()).state_dict()
    del state["v_net.out_proj.bias"]
    for content, message in [
        ({"cfg": forecast_cfg(), "model_state": state}, "missing: v_net.out_proj.bias"),
        (state, "lacks cfg or model_state"),
        ({"cfg": SimpleNamespace()}, "cannot be loaded"),
    ]:
        torch.save(content, tmp_path / "model.pt")
        with pytest.raises(RunnerError, match=message):
            Checkpoint(tmp_path / "model.pt", CPU, fused=False)
    (tmp_path / "model.pt").write_text("version 1")
    with pytest.raises(IntegrityError, match="under 1024 bytes"):
        Checkpoint(tmp_path / "model.pt", CPU, fused=False)


class Setting:
    """A family's stages, on made-up data."""

    def __init__(self, family, folder, make_stage):
        self.family, self._make_stage, self.row = family, make_stage, {"solver": "heun", "nfe": 4}
        self.options = {"task": "molecule_3d_set1", "prefix": "", "rollout_steps": 3, "stride": 4}
        if family is forecasts:
            (folder / "series.tsf").write_text(made_up_tsf(4))
            self.assets = {"model": save(folder / "model.pt", forecast_cfg()), "data": folder / "series.tsf"}
        else:
            stats = molecule_examples(trajectories := made_up_trajectories(2), "OHH", 4)[2]
            model = save(folder / "model.pt", molecule_cfg(), molecule_stats=stats)
            self.assets = {"model": model, "data": write_processed(folder / "processed", trajectories)}
            self.row["molecule_feature_map"] = feature_map(np.float32(stats["reference_coords"]))

    def run(self, batch_size, samples=None, stage=None):
        options = self.options | {"solver": "heun", "steps": 4, "time_grid": GRID, "ensemble": 3}
        settings = {"options": options, "samples": samples, "seed": 0, "batch_size": batch_size}
        self.stage = stage or self._make_stage(self.assets, settings)
        return self.family.run(self.stage)["samples"]

    def replay(self, index=0, first_seed=0, grids=(GRID,) * 3, **case):
        runtime = self.family.load(self._make_stage(self.assets), {"main": self.options})
        target = tensor_digest(runtime._problems["main"].window(index).target)
        case = {"backbone": "main", "example_idx": index, "target_sha256": target} | case
        seeds = list(range(first_seed, first_seed + 3))
        measurement = Measurement(label="row 7", folder="", row=self.row, case=case, seeds=seeds, grids=grids)
        settings = {"runtime": self.family.__name__, "options": {"main": self.options}, "measurements": [measurement]}
        return measure.run(self._make_stage(self.assets, settings))["outcomes"][0]["metrics"]


@pytest.fixture(params=[forecasts, molecules], ids=["forecasts", "molecules"])
def setting(request, tmp_path, make_stage):
    return Setting(request.param, tmp_path, make_stage)


def only(family):
    return pytest.mark.parametrize("setting", [family], indirect=True)


def test_batches_give_what_one_member_at_a_time_gives(setting):
    samples = setting.run(batch_size=3)
    assert len(samples) == 4
    for index, sample in enumerate(samples):
        assert setting.replay(index, sample["seed"]) == pytest.approx(sample["values"], rel=1e-4)
    spread_out = setting.run(batch_size=1, samples=2)
    assert [(one["id"], one["seed"]) for one in spread_out] == [(one["id"], one["seed"]) for one in samples[::2]]


def test_run_encodes_each_history_once_and_resumes(setting, monkeypatch):
    from tasks.sequences.otflow import OTFlow

    encoded, encode = [], OTFlow.encode
    monkeypatch.setattr(OTFlow, "encode", lambda self, history: encoded.append(len(history)) or encode(self, history))
    samples = setting.run(batch_size=2)
    one_batch = [2] if setting.family is forecasts else [2, 6, 6]
    assert encoded == one_batch * 2
    (setting.stage.folder / "batches/2.json").unlink()
    assert setting.run(batch_size=2, stage=setting.stage) == samples and encoded == one_batch * 3


def test_each_member_runs_on_its_own_clock(setting):
    other = [0, 0.8, 1]
    results = [setting.replay(grids=grids) for grids in ([GRID] * 3, [other, GRID, GRID], [GRID, GRID, other])]
    assert len({tuple(metrics.values()) for metrics in results}) == 3


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"target_sha256": "0"}, "target_sha256"),
        ({"example_idx": 4}, "example_idx"),
        ({"grids": [GRID] * 2}, "ensemble_size"),
        ({"grids": [[0, 1]] * 3}, "nfe is 4"),
    ],
)
def test_replay_refuses(setting, changes, field):
    with pytest.raises(RunnerError, match=f"row 7: .*{field}"):
        setting.replay(**changes)


def test_samples_that_are_not_finite_are_refused(setting):
    saved = torch.load(setting.assets["model"])
    saved["model_state"]["v_net.out_proj.bias"].fill_(torch.inf)
    torch.save(saved, setting.assets["model"])
    with pytest.raises(IntegrityError, match=r"row 7: metrics .* NaN or infinity"):
        setting.replay()
    with pytest.raises(IntegrityError, match="NaN or infinity"):
        setting.run(batch_size=2)


@only(molecules)
def test_molecules_need_their_own_geometry_and_statistics(setting):
    setting.row["molecule_feature_map"]["length_scale"] += 1e-9
    with pytest.raises(IntegrityError, match="row 7: molecule_feature_map"):
        setting.replay()
    save(setting.assets["model"], molecule_cfg())
    with pytest.raises(InputError, match=r"backbones\.main: .*no molecule_stats"):
        setting.replay()


@only(forecasts)
def test_forecasts_need_the_models_time_features_and_shape(setting):
    with pytest.raises(InputError, match="--samples is 5"):
        setting.run(batch_size=1, samples=5)
    setting.options["time_feature_mode"] = "none"
    with pytest.raises(InputError, match="time_feature_mode is none"):
        setting.replay()
    save(setting.assets["model"], molecule_cfg())
    with pytest.raises(InputError, match="state_dim of 9"):
        setting.run(batch_size=1)


@only(forecasts)
def test_ambiguous_series_are_refused(setting, tmp_path):
    setting.assets["data"].write_text(made_up_tsf(4).replace("T3:", "T0:"))
    with pytest.raises(InputError, match="Two examples have the id 'T0'"):
        setting.run(batch_size=2)
    (folder := tmp_path / "both").mkdir()
    for name in ("solar.tsf", "weather.tsf"):
        (folder / name).write_text(made_up_tsf())
    setting.assets["data"] = folder
    with pytest.raises(InputError, match=r"several \.tsf files"):
        setting.run(batch_size=2)


@only(forecasts)
def test_an_adapter_serves_both_stages_and_must_stay_frozen(setting, tmp_path):
    (adapter := tmp_path / "mine.py").write_text(EXAMPLE.read_text())
    setting.assets["model"], setting.options["adapter"] = adapter, adapter.name
    sample = setting.run(batch_size=4)[1]
    assert setting.replay(1, sample["seed"]) == pytest.approx(sample["values"])
    adapter.write_text(EXAMPLE.read_text().replace("        mean =", "        self.spread += 1\n        mean ="))
    with pytest.raises(IntegrityError, match="row 7: backbone 'main' is not frozen"):
        setting.replay()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def context", "def summary", "no valid context"),
        ("24, 8, 8", "24, 8.0, 8", "no valid horizon"),
        ("* (x - u * mean)", "* (x - u * mean)[None]", r"returned \(1, 2, 8\) for x of \(2, 8\)"),
        ("self.decays\n", "self.decay\n", r"mine.py, line \d+: AttributeError"),
    ],
)
def test_a_wrong_adapter(tmp_path, old, new, message):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        Adapter(tmp_path / "mine.py", None, CPU).field(torch.zeros(1, 24, 1), 2)(torch.zeros(2, 8), 0.5)
