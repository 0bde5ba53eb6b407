"""Chooses the generator by what --model is: a checkpoint file is rfpp's, and a snapshot is diffusers'."""

from importlib import import_module

from runner.contract.stages import GenerateSettings
from tasks.generators import Generator
from tasks.stage import Stage


def load(stage: Stage, settings: GenerateSettings) -> Generator:
    module = "rfpp" if "base" in stage.request.assets else "unconditional"
    return import_module(f"tasks.generators.{module}").load(stage, settings)
