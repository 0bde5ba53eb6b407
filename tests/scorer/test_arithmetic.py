from unittest.mock import Mock

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

from tasks.metrics import Evidence, Features, frechet, inception_score, kid, precision_recall
from tasks.metrics.ssim import ssim

CPU = torch.device("cpu")
KID = {"subsets": 100, "subset_size": 1000, "seed": 2020}
random = np.random.RandomState(0)
A, B = random.randn(200, 16), 1.1 * random.randn(200, 16) + 0.2


def measured(module, first, second, **options):
    return module.measure(Evidence([Features(first, CPU)], Features(second, CPU), options, True, Mock(), {}))


def test_published_fixture():
    assert measured(frechet, A, B).value == pytest.approx(2.02855717634952, rel=1e-10)
    result = measured(kid, A, B, **KID | {"subset_size": 50})
    assert (result.value, result.details["std"]) == pytest.approx((0.19798883833116662, 0.09206282887088887), rel=1e-10)
    scores = inception_score.split_scores(torch.tensor(A), 10, 2020)
    assert (scores.mean(), scores.std(correction=0)) == pytest.approx((1.4585762336397854, 0.06273642625141297))


@given(st.integers(2, 40), st.integers(2, 40), st.integers(1, 24), st.integers(0, 99))
def test_frechet_equals_the_matrix_root_at_any_rank_and_is_symmetric(count, other, width, seed):
    draw = np.random.default_rng(seed).normal
    first, second = draw(size=(count, width)), draw(0.5, 2, (other, width))
    one, two = (np.atleast_2d(np.cov(rows.T)) for rows in (first, second))
    root = np.sqrt(scipy.linalg.eigvals(one @ two).astype(complex)).real.sum()
    expected = np.square(first.mean(0) - second.mean(0)).sum() + one.trace() + two.trace() - 2 * root
    assert measured(frechet, first, second).value == pytest.approx(expected, rel=1e-6)
    assert measured(frechet, second, first).value == pytest.approx(expected, rel=1e-6)
    assert measured(frechet, first, first).value == 0


def test_a_set_with_dead_features_against_itself_is_zero():
    rows = np.abs(np.random.default_rng(0).normal(size=(600, 256))).astype(np.float32) * np.logspace(0, -6, 256)
    rows[:, ::7] = 0
    assert measured(frechet, rows, rows).value == 0


@pytest.mark.parametrize(("module", "options"), [(frechet, {}), (kid, KID)])
def test_influence_is_what_leaving_a_sample_out_changes(module, options):
    result = measured(module, A, B[:199], **options)
    without = np.array([measured(module, np.delete(A, row, 0), B[:199], **options).value for row in range(40)])
    jackknife = -199 * (without - without.mean())
    influence = np.array(result.per_sample[:40])
    assert np.abs(jackknife - (influence - influence.mean())).max() < 0.1 * np.abs(jackknife).max()


def test_extrapolation_removes_most_of_the_small_sample_bias():
    draw = np.random.default_rng(0).normal
    result = measured(frechet, draw(size=(400, 64)), draw(size=(50_000, 64)))
    assert result.value > 2
    assert abs(result.details["extrapolated"]) < 0.15 * result.value
    assert measured(frechet, A[:12], B).per_sample is None


def test_kid_is_the_same_by_either_route_and_keeps_its_sign():
    from torch_fidelity.metric_kid import kid_features_to_metric

    for size in (5, 150):
        theirs = kid_features_to_metric(torch.tensor(A), torch.tensor(B), kid_subset_size=size, verbose=False)
        ours = measured(kid, A, B, **KID | {"subset_size": size})
        assert ours.value == pytest.approx(theirs["kernel_inception_distance_mean"], rel=1e-10)
    shrunk = measured(kid, A[:50], A[:50], **KID)
    assert shrunk.value < 0
    assert shrunk.resolved == {"subset_size": 50}


def test_inception_score_of_a_set_sorted_by_class():
    logits = 30 * torch.eye(10).repeat_interleave(100, 0)
    assert inception_score.split_scores(logits, 10, 2020).mean() > 9


def test_precision_and_recall_tell_a_narrow_model_from_a_wide_one():
    values = {
        (scale, side): measured(precision_recall, scale * A, B, neighbours=3, covered=side).value
        for scale in (0.3, 3)
        for side in ("generated", "reference")
    }
    assert min(values[0.3, "generated"], values[3, "reference"]) > 0.9
    assert max(values[0.3, "reference"], values[3, "generated"]) < 0.1


def test_ssim_gives_the_published_value_and_agrees_with_torchmetrics():
    from torchmetrics.functional.image import structural_similarity_index_measure

    draw = np.random.RandomState(0).randint
    first = draw(0, 256, (32, 32, 3))
    pair = [
        torch.tensor(p / 255).permute(2, 0, 1)[None] for p in (first, (first + draw(-64, 65, first.shape)).clip(0, 255))
    ]
    assert ssim(*pair).item() == pytest.approx(0.8879725300385952, abs=1e-12)
    faint = [0.5 + image[:, :, :27] / 50 for image in pair]
    expected = structural_similarity_index_measure(*faint, data_range=1.0).item()
    assert ssim(*(image.float() for image in faint)).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("sizes", [(4, 5), (129, 257), (700, 386)])
def test_strips_give_what_whole_matrices_give(sizes):
    first, second = (torch.randn(size, 6, generator=torch.Generator().manual_seed(size)) for size in sizes)
    across = torch.cdist(first.double(), second.double())
    radii = [torch.cdist(rows.double(), rows.double()).kthvalue(4).values for rows in (first, second)]
    shares = precision_recall.coverage(first, second, 3, {"generated", "reference"}, Mock())
    assert shares["generated"] == (across <= radii[1]).any(1).double().mean()
    assert shares["reference"] == (across <= radii[0][:, None]).any(0).double().mean()
    kernels = [(a.double() @ b.double().T / 6 + 1) ** 3 for a, b in ((first, first), (second, second), (first, second))]
    within = sum((k.sum() - k.trace()) / (len(k) * (len(k) - 1)) for k in kernels[:2])
    assert kid.block_estimate(first, second) == pytest.approx((within - 2 * kernels[2].mean()).item(), abs=1e-13)
