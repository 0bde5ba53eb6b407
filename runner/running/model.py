"""What is being evaluated: the model's assets, the generator that runs it, and its environment."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.assets import Asset
from runner.assets.selection import PIXELMODEL
from runner.assets.sources import WEIGHT_SUFFIXES, source_from_text
from runner.backends.environments import Environment, with_requirements
from runner.catalog import anchored, builtin_catalog
from runner.catalog.models import AssetSource, Task
from runner.contract.errors import InputError
from runner.options import flag_name
from runner.scripts import Script, code_source, read_declaration
from runner.session import Session


class Declaration(Script):
    image: str | None = None


@dataclass
class Model:
    task: Task
    generator: str
    # Role in the stage -> asset name, and the sources of the names that the catalog lacks.
    roles: dict[str, str]
    sources: dict[str, AssetSource]
    declaration: Declaration = field(default_factory=Declaration)
    adapter: str | None = None

    def assets(self, session: Session) -> dict[str, Asset]:
        ready = session.assets.require(self.roles.values())
        for name, asset in ready.items():
            is_remote = session.assets.known[name].hub and not session.assets.local_path(name)
            if name == self.roles.get("model") and is_remote and any(f.endswith(".py") for f in asset.files):
                raise InputError(
                    f"{asset.source} is code, which is never run straight from the Hub.",
                    "Download and read it, then pass its folder or file to --model.",
                )
        return {role: ready[name] for role, name in self.roles.items()}

    def environment(self, session: Session) -> Environment:
        stage = self.task.generate
        if image := self.declaration.image or stage.image:
            command = tuple(stage.command) if stage.command and not self.adapter else None
            return Environment(stage.environment, image=image, command=command)
        base = session.environment(stage.environment)
        if self.declaration.dependencies and session.backend.follows_lock(base):
            return with_requirements(session.store, base, self.declaration.dependencies, offline=session.setup.offline)
        return base


def choose_model(task: Task, given: str | AssetSource | None, options: dict[str, Any]) -> Model:
    """Removes the options that name assets from `options`."""
    model = Model(task, task.generate.generator, dict(task.generate.assets), anchored(task.assets, task.folder))
    named = {name: options.pop(name) for name, option in task.options.items() if option.type == "asset"}
    for role, value in (named | {"model": given}).items():
        if value:
            model.roles[role] = role
            model.sources[role] = value if isinstance(value, AssetSource) else source_from_text(value, flag_name(role))
    if "model" not in model.roles:
        return model
    source = (builtin_catalog().assets | model.sources)[model.roles["model"]]
    if source.path and source.path.suffix == ".py":
        _use_python_file(model, source.path)
    elif task.generate.checkpoint_base and _is_checkpoint(source):
        model.roles["base"] = task.generate.checkpoint_base
    elif (
        source.path
        and (expected := task.generate.model_files)
        and not any((source.path / n).exists() for n in expected)
    ):
        raise InputError(
            f"{source.path} is no model for this task: it has no {' or '.join(expected)}.",
            "Give a diffusers snapshot's folder, or a .py file; see --help.",
        )
    return model


def _is_checkpoint(source: AssetSource) -> bool:
    return bool(source.path and source.path.is_file()) or any(n.endswith(WEIGHT_SUFFIXES) for n in source.include)


def _use_python_file(model: Model, path: Path) -> None:
    name, folder = model.roles["model"], path.parent
    if path.name == PIXELMODEL[0] and (folder / PIXELMODEL[1]).is_file():
        model.sources[name] = AssetSource(path=folder, include=list(PIXELMODEL))
        return
    model.generator, model.adapter, model.declaration = (
        "tasks.generators.adapter",
        path.name,
        read_declaration(Declaration, path),
    )
    if clashes := model.declaration.assets.keys() & {*model.roles, *model.sources, *builtin_catalog().assets}:
        raise InputError(f"{path} declares the asset {min(clashes)}, and that name is taken.", "Rename it.")
    model.sources[name] = code_source(path, model.declaration.include)
    model.sources |= anchored(model.declaration.assets, folder)
    model.roles |= {asset: asset for asset in model.declaration.assets}
