"""Against the four tools, stage by stage: the network's input, its features, and the score."""

import numpy as np
import pytest
import torch
from PIL import Image

from tasks.data.views import StretchedUnrounded, Whole
from tasks.extraction.batching import agrees_in
from tasks.extraction.extractor import Item
from tasks.metrics import inception
from tests.command import SHARED_FILES
from tests.pictures import picture
from tests.scorer.peers import Peer, downloading
from tests.scorer.scoring import assets_in, extraction, listed, run_score

PROTOCOLS = ["pytorch-fid", "torch-fidelity", "torchmetrics", "clean"]
PHOTOGRAPHS = ["flower.jpg", "hopper.png", "app13-multiple.jpg", "sugarshack.mpo"]
CPU = torch.device("cpu")


def two_sets(kind, root, count):
    """Real images where the public files are at hand, and drawn twins of them elsewhere."""
    if not SHARED_FILES.is_dir():
        sizes = [(32, 32)] if kind == "cifar" else [(480, 360), (128, 128), (256, 160), (640, 480)]
        images = [picture(seed, *sizes[seed % len(sizes)]) for seed in range(2 * count)]
    elif kind == "cifar":
        arrays = np.load(SHARED_FILES / "cifar10" / "cifar10_train_first2000.npz")["images"]
        images = list(map(Image.fromarray, arrays[: 2 * count]))
    else:
        photographs = [Image.open(SHARED_FILES / "images" / name).convert("RGB") for name in PHOTOGRAPHS]
        images = [p.crop((5 * n, 3 * n, p.width, p.height)) for n in range(2 * count) for p in [photographs[n % 4]]]
    for index, image in enumerate(images):
        (folder := root / "ab"[index // count]).mkdir(exist_ok=True)
        image.save(folder / f"{index:03d}.{'png' if kind == 'cifar' else 'jpg'}")
    return root / "a", root / "b"


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        ("pytorch-fid", [10.5, 24.5, 114.5, 160.5]),
        ("torch-fidelity", [0, 4, 64, 100]),
        ("torchmetrics", [21.08163, 34.77551, 105.48979, 138.93877]),
        ("clean", [13.01066, 27.06373, 109.25381, 149.99413]),
    ],
)
def test_each_resize_gives_its_published_vector(protocol, expected, monkeypatch):
    monkeypatch.setattr(inception, "SIZE", 2)
    squares = np.dstack([(np.arange(16) ** 2).astype(np.uint8).reshape(4, 4)] * 3)
    view = StretchedUnrounded(2) if protocol == "clean" else Whole()
    scaled = inception.preprocess(torch.tensor(view(squares)).permute(2, 0, 1)[None].float(), protocol)
    restored = (scaled + 1) * 127.5 if protocol == "pytorch-fid" else scaled * 128 + 128
    assert restored[0, 0].flatten().tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["cifar", "photographs"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_pixels_features_and_fid_agree(protocol, kind, stand_ins, make_stage, tmp_path):
    assets = assets_in(stand_ins)
    first, second = two_sets(kind, tmp_path, 5)
    peer = Peer(protocol, assets["inception"])
    theirs = [peer.features(sorted(folder.iterdir())) for folder in (first, second)]

    ours = inception.load(make_stage(assets), extraction("inception", fid_protocol=protocol), CPU)
    views = [ours.view(np.asarray(Image.open(file))) for file in sorted(first.iterdir())[:4]]
    pixels = torch.cat([inception.preprocess(ours.upload([view]), protocol) for view in views])
    pixel_gap = (pixels - torch.cat(peer.inputs[:4])).abs().max()
    features = ours([Item("", (view,), "") for view in views])
    feature_gap = (features - theirs[0][:4]).norm() / features.norm()
    fid = run_score(make_stage, assets, ["fid"], listed(first), listed(second), protocol).metrics["fid"].value
    score_gap = abs(fid / peer.fid(*theirs) - 1)

    print(f"{protocol} on {kind}: pixels {pixel_gap:.0e}, features {feature_gap:.0e}, FID {score_gap:.0e}")
    assert pixel_gap < 1e-5
    assert feature_gap < 1e-5
    assert fid > 1
    assert score_gap < 1e-4


@pytest.mark.filterwarnings("ignore")
def test_the_command_agrees_with_torch_fidelity_and_pytorch_fid_reads_its_statistics(stand_ins, cli, tmp_path):
    import torch_fidelity
    from pytorch_fid.fid_score import compute_statistics_of_path
    from pytorch_fid.inception import InceptionV3

    weights = assets_in(stand_ins)["inception"]
    first, second = two_sets("cifar", tmp_path, 20)
    options = [f"--asset=inception={weights}", "--backend=local", "--precision=exact"]
    ours = cli.json(
        "score", first, second, "--metrics=kid,is,precision,recall", "--fid-protocol=torch-fidelity", *options
    )
    theirs = torch_fidelity.calculate_metrics(
        input1=str(first),
        input2=str(second),
        cuda=False,
        verbose=False,
        save_cpu_ram=True,
        feature_extractor="inception-v3-compat",
        feature_extractor_weights_path=str(weights),
        kid_subset_size=20,
        **dict.fromkeys(("kid", "isc", "prc"), True),
    )
    values = {name: metric["value"] for name, metric in ours["metrics"].items()}
    print(
        {
            name: f"{abs(values[name] / theirs[key] - 1):.0e}"
            for name, key in (("kid", "kernel_inception_distance_mean"), ("is", "inception_score_mean"))
        }
    )
    assert values["kid"] == pytest.approx(theirs["kernel_inception_distance_mean"], abs=1e-6)
    assert values["is"] == pytest.approx(theirs["inception_score_mean"], rel=1e-5)
    assert (values["precision"], values["recall"]) == pytest.approx((theirs["precision"], theirs["recall"]))
    assert ours["protocol"]["metrics"]["kid"]["subset_size"] == 20

    cli("score", first, "--save-stats=a.npz", *options)
    with downloading(weights):
        expected = compute_statistics_of_path(str(first), InceptionV3(), 10, 2048, "cpu", 0)
    for read, computed in zip(
        compute_statistics_of_path(str(tmp_path / "a.npz"), None, 1, 2048, "cpu"), expected, strict=True
    ):
        np.testing.assert_allclose(read, computed, atol=1e-4)


def test_the_probe_accepts_a_close_precision_and_refuses_a_coarse_one(stand_ins, make_stage):
    from tasks.metrics import clip

    extractor = clip.load(make_stage(assets_in(stand_ins)), extraction("clip-b32"), CPU)
    assert agrees_in(torch.float16, extractor)
    extractor._model.visual_projection.weight.data *= 1e6  # Overflows float16.
    assert not agrees_in(torch.float16, extractor)
