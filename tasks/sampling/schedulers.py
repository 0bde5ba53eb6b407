"""diffusers' schedulers by the names that --scheduler takes."""

import inspect
import json
from typing import Any

import diffusers

from runner.contract.errors import InputError

CLASSES = {
    "ddim": "DDIMScheduler",
    "dpm++": "DPMSolverMultistepScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler-a": "EulerAncestralDiscreteScheduler",
    "pndm": "PNDMScheduler",
    "unipc": "UniPCMultistepScheduler",
}


def choose_scheduler(own: Any, name: str) -> Any:
    """The named solver, on the noise schedule of the model's own scheduler."""
    if name == "default":
        return own
    config = {key: value for key, value in own.config.items() if key not in ("algorithm_type", "solver_type")}
    if not (type(own).__name__.startswith("FlowMatch") or config.get("use_flow_sigmas")):
        return getattr(diffusers, CLASSES[name]).from_config(config)
    shift = config["flow_shift"] if config.get("use_flow_sigmas") else config["shift"]
    if name == "euler":
        return diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
    if name not in ("dpm++", "unipc"):
        raise InputError(f"--scheduler {name} cannot drive a flow model.", "Use euler, dpm++ or unipc.")
    flow = {"use_flow_sigmas": True, "flow_shift": shift, "prediction_type": "flow_prediction"}
    return getattr(diffusers, CLASSES[name])(**flow)


def describe_scheduler(scheduler: Any) -> dict[str, Any]:
    """Its class and the settings that differ from the class's defaults, which a new library release extends."""
    parameters = inspect.signature(type(scheduler).__init__).parameters
    changed = {k: v for k, v in scheduler.config.items() if k in parameters and v != parameters[k].default}
    return {"class": type(scheduler).__name__} | json.loads(json.dumps(changed), parse_constant=str)
