"""Chooses the generator by what --model is, so that any model can run under any prompt task."""

from importlib import import_module

from runner.contract.stages import GenerateSettings
from tasks.generators import Generator
from tasks.stage import Stage


def load(stage: Stage, settings: GenerateSettings) -> Generator:
    module = "pixelmodel" if (stage.asset("model") / "model.png").exists() else "diffusion"
    generator: Generator = import_module(f"tasks.generators.{module}").load(stage, settings)
    return generator
