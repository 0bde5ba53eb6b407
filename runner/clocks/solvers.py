"""Solvers' names, and how many steps a number of network calls (NFE) buys. The updates are in `tasks.sampling`."""

from runner.contract.errors import InputError

FLOW_SOLVERS = ("euler", "heun", "midpoint_rk2", "dpmpp2m")
SOLVERS = (*FLOW_SOLVERS, "ddim", "ipndm", "ipndm_v")
TWO_CALLS_A_STEP = ("heun", "midpoint_rk2")
ALIASES = {
    **dict.fromkeys(("dpmpp_2m", "dpm++", "dpm++2m", "dpm++_2m"), "dpmpp2m"),
    **dict.fromkeys(("rk2", "heun_rk2", "heun/rk2"), "heun"),
    **dict.fromkeys(("midpoint-rk2", "rk2_midpoint", "midpoint rk2"), "midpoint_rk2"),
}
MAX_NFE = 10_000


def canonical_solver(name: str, allowed: tuple[str, ...] = SOLVERS) -> str:
    key = name.strip().lower()
    if (key := ALIASES.get(key, key)) not in allowed:
        raise InputError(f"There is no solver {name!r} here.", f"Choose from: {', '.join(allowed)}.")
    return key


def step_count(solver: str, nfe: int) -> int:
    if not 1 <= nfe <= MAX_NFE:
        raise InputError(f"nfe cannot be {nfe}.", f"Give a number from 1 to {MAX_NFE:,}.")
    if canonical_solver(solver) not in TWO_CALLS_A_STEP:
        return nfe
    if nfe % 2:
        raise InputError(f"nfe cannot be {nfe}: {solver} calls the network twice a step.", "Give an even number.")
    return nfe // 2
