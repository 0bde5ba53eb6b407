import math

import numpy as np
import pytest
import torch

from runner.contract.errors import IntegrityError
from tasks.sampling.solvers import Counted, solve_flow, solve_vp, vp_schedule
from tests.vectors import cases

SD15 = np.cumprod(1 - np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2)


def field(given, x, time):
    return given["a"] * x, given["b"] * math.sin(3 * time) + given["c"] * torch.tanh(x)


@pytest.mark.parametrize(("given", "expected"), cases("flow_solvers"))
def test_flow_solvers(given, expected):
    times = []

    def velocity(x, u):
        times.append(u)
        linear, rest = field(given, x, u)
        return rest - linear

    counted = Counted(velocity)
    final = solve_flow(counted, torch.tensor(given["x0"]), given["time_grid"], given["solver"])
    assert final.tolist() == pytest.approx(expected["final"], abs=1e-6)
    assert times == pytest.approx(expected["call_times"], abs=1e-6)
    counted.require(expected["nfe"])
    with pytest.raises(IntegrityError, match="nfe is 3"):
        counted.require(3)


@pytest.mark.parametrize("solver", ["ipndm", "ipndm_v"])
@pytest.mark.parametrize(("given", "expected"), cases("ipndm"))
def test_variance_preserving_solvers(given, expected, solver):
    states = []

    def noise(x, timestep):
        states.append(x)
        return sum(field(given, x, (timestep + 1) / 1000))

    states.append(solve_vp(noise, torch.tensor(given["x0"]), given["time_grid"], SD15, solver))
    assert vp_schedule(given["time_grid"], SD15)[1] == pytest.approx(expected["alpha"], abs=5e-6)
    np.testing.assert_allclose(torch.stack(states), expected[solver], atol=5e-5, rtol=0)


def test_ddim_is_diffusers_ddim_on_whole_timesteps():
    from diffusers import DDIMScheduler

    scheduler = DDIMScheduler(clip_sample=False, set_alpha_to_one=False, timestep_spacing="trailing")
    scheduler.set_timesteps(4)
    start = expected = torch.linspace(-1, 1, 5)
    for timestep in scheduler.timesteps:
        expected = scheduler.step(torch.tanh(expected), timestep, expected).prev_sample
    grid = [1 - timestep / 999 for timestep in [*scheduler.timesteps.tolist(), 0]]
    found = solve_vp(lambda x, _: torch.tanh(x), start, grid, scheduler.alphas_cumprod, "ddim")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
