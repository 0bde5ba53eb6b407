"""The SANA and SD1.5 runtime: one stage makes the images and another scores them, and both stay loaded.

They run through diffusers, where GenODE runs other code, so the binding names this implementation and not GenODE's.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from runner.catalog import builtin_catalog, load_task
from runner.catalog.models import AssetSource
from runner.contract.errors import InputError
from runner.contract.measurements import IMAGE_NAME, Measurement, Outcome, naming
from runner.contract.stages import Extraction
from runner.digests import digest_file, digest_json
from runner.genode.files import Digest, Fields, Place, Text, checked, difference, read_object, require_same, write_json
from runner.genode.identities import prompt_reference_id, text_protocol
from runner.genode.objectives import OBJECTIVES
from runner.genode.rows import Row
from runner.genode.runtime import Measure, Measurer, Runtime, staged
from runner.running.model import choose_model
from runner.session import Session

# Raise it when a change of ours moves the images.
IMPLEMENTATION = "runner-diffusers-v1"
GUIDANCE = {"sana": 4.5, "sd15": 7.5}
# The flow shift is SANA's own, which GenODE records and does not apply to a clock.
SOLVER_FACTS: dict[str, dict[str, Any]] = {
    "euler": {"pag": False, "flow_shift": 3.0},
    "ipndm": {"order": 2, "solver_protocol": "ld3_fixed_ab2_v1"},
    "ipndm_v": {"order": 2, "solver_protocol": "sigma_over_alpha_ab2_v1"},
}
CHECKPOINTS = {
    "sana": ["checkpoints/Sana_600M_512px_MultiLing.pth"],
    "sd15": ["v1-5-pruned-emaonly.safetensors", "v1-5-pruned-emaonly.ckpt"],
}
UPSTREAM = {"sana": "NVlabs/Sana", "sd15": "LD3"}


class Versions(Fields):
    vqa_model: Literal["clip-flant5-xxl", "clip-flant5-xl"]


class Scorer(Fields):
    python: str | None = None
    device: str = "auto"
    asset_manifest: Place
    asset_manifest_sha256: Digest
    versions: Versions
    weight_fingerprints: list[str] = []


class TextFiles(Fields):
    generator_config: Place
    scorer: Scorer


class GeneratorConfig(Fields):
    backbone: str
    asset_manifest: Place
    solver: str | None = None


class Snapshot(Fields):
    snapshot: Place


class ModelSnapshot(Snapshot):
    revision: Text


class TextCase(Fields):
    prompt: Text
    image_id: int | str
    caption_id: int | str
    reference_id: str


class TextRow(Fields):
    ensemble_size: Literal[1]
    seed: int = Field(ge=0, lt=2**64)


class TextRuntime(Runtime):
    _generator: Measurer
    _scorer: Measurer

    def __init__(self, config: dict[str, Any], path: Path) -> None:
        super().__init__(config, path)
        files, solvers = checked(TextFiles, config, path), OBJECTIVES[self.task].solvers
        generator = checked(GeneratorConfig, read_object(files.generator_config), files.generator_config)
        self._settings, self._solver = files.scorer, generator.solver or solvers[0]
        self.device = config.get("device", files.scorer.device)
        with naming(files.generator_config):
            require_same("backbone", generator.backbone, self.task, "the runtime's task")
            if self._solver not in solvers:
                raise InputError(f"solver is {self._solver!r}.", f"Its backbone takes: {', '.join(solvers)}.")
        model = checked(ModelSnapshot, *_entry(generator.asset_manifest, self.task))
        reward = checked(Snapshot, *_entry(files.scorer.asset_manifest, "image_reward"))
        with naming(path):
            stated, found = files.scorer.asset_manifest_sha256, digest_file(files.scorer.asset_manifest)
            require_same("scorer.asset_manifest_sha256", stated, found, "its file's")
        with naming(generator.asset_manifest):
            task = load_task(self.task)
            self._model = choose_model(task, self._weights(model.snapshot), dict.fromkeys(task.options))
        self._revision, catalog = model.revision, builtin_catalog()
        reward_source = AssetSource(path=reward.snapshot, include=catalog.assets["image-reward"].include)
        self.sources = self._model.sources | {"image-reward": reward_source}
        names = {"preference": "image-reward", "alignment": files.scorer.versions.vqa_model}
        self._extractors = {metric: catalog.extractors[name] for metric, name in names.items()}

    def _weights(self, snapshot: Path) -> AssetSource:
        for name in ("model_index.json", *CHECKPOINTS[self.task]):
            if (snapshot / name).is_file():
                return AssetSource(path=snapshot if name.endswith(".json") else snapshot / name)
        raise InputError(
            f"{self.task}.snapshot: {snapshot} holds neither model_index.json nor {CHECKPOINTS[self.task][-1]}.",
            "Give a diffusers snapshot, or the folder of that checkpoint.",
        )

    def interpreters(self, python: str) -> list[str]:
        return [f"generator={python}", *([f"scorer={self._settings.python}"] if self._settings.python else [])]

    def member_seeds(self, row: Row, case: Any) -> list[int]:
        fields, seeds = checked(TextCase, case, "Its case"), [checked(TextRow, row, "Its fields").seed]
        require_same("solver", row["solver"], self._solver, "the one that generator_config runs")
        require_same("sample_seeds", row.get("sample_seeds") or seeds, seeds, "its seed")
        require_same("reference_id", row["reference_id"], prompt_reference_id(row["context_id"], case), "its prompt's")
        require_same("The case's reference_id", fields.reference_id, row["reference_id"], "the row's")
        return seeds

    def obstacle(self, row: dict[str, Any]) -> str | None:
        binding = row.get("backbone_binding")
        stated = binding.get("runtime") if isinstance(binding, dict) else None
        if isinstance(stated, dict) and "implementation_sha256" in stated:
            return (
                f"backbone_binding is GenODE's, which runs {self.task} through {UPSTREAM[self.task]}'s code. Here it "
                "runs through diffusers, so GenODE's stored text bindings and contexts cannot replay"
            )
        if found := difference("The runtime's scorer", self.config["scorer"], self._scorer_here(), "this machine's"):
            return found
        differences = (difference(name, row.get(name), here, "this machine's") for name, here in self._fields().items())
        return next(filter(None, differences), None)

    def _scorer_here(self) -> dict[str, Any]:
        loaded = self._scorer.loaded
        return dict(self.config["scorer"]) | {
            "versions": loaded.facts | {"vqa_model": self._settings.versions.vqa_model},
            "weight_fingerprints": [loaded.fingerprints[metric] for metric in self._extractors],
        }

    def _fields(self) -> dict[str, Any]:
        """A row's identities. The first call loads the scorers, then the generator."""
        scorer, loaded = self._scorer_here(), self._generator.loaded
        runtime = {"backbone": self.task, "cfg": GUIDANCE[self.task], "assets": self._revision}
        binding = {
            "task": self.task,
            "backbone_revision": self._revision,
            "solver": self._solver,
            "runtime": runtime | SOLVER_FACTS[self._solver] | loaded.facts | {"implementation": IMPLEMENTATION},
            "weights": loaded.fingerprints,
            "context_source": "pooled_native_text",
        }
        return {"backbone_binding": binding, "measurement_protocol": text_protocol(binding, scorer)}

    def start(self, session: Session, output: Path) -> AbstractContextManager[Measure]:
        generator, scorer = session.environment("generator"), session.environment("scorer")
        names = [name for extractor in self._extractors.values() for name in extractor.assets.values()]
        ready = session.provide([*self._model.roles.values(), *names], [generator, scorer])
        options = {"task": self.task, "solver": self._solver, "guidance": GUIDANCE[self.task]}
        specs = {name: one.model_dump(include=set(Extraction.model_fields)) for name, one in self._extractors.items()}
        weights = {name: ready[name] for name in names}
        return self._both(
            staged(session, output, generator, self._model.assets(session), "tasks.paired.text_images", options),
            staged(session, output, scorer, weights, "tasks.paired.text_scores", specs, prefix="score-"),
            output,
        )

    @contextmanager
    def _both(
        self, generator: AbstractContextManager[Measurer], scorer: AbstractContextManager[Measurer], output: Path
    ) -> Iterator[Measure]:
        with generator as self._generator, scorer as self._scorer:
            yield lambda measurements: self._measure(measurements, output)

    def _measure(self, measurements: list[Measurement], output: Path) -> list[Outcome]:
        fields, scorer, outcomes = self._fields(), self._scorer_here(), []
        if scorer != self.config["scorer"]:
            self.renewed_config = self.config | {"scorer": scorer}
        images = self._generator(measurements)
        for measurement, image, scored in zip(measurements, images, self._scorer(measurements), strict=True):
            folder = output / measurement.folder
            request = scorer | {"prompt": measurement.case["prompt"], "image": str(folder / IMAGE_NAME)}
            write_json(folder / "score-request.json", request)
            write_json(folder / "score-request.result.json", scored.metrics)
            own = fields | {"context_embedding_sha256": digest_json(image.context)}
            outcomes.append(Outcome(metrics=scored.metrics, context=image.context, fields=own))
        return outcomes


def _entry(manifest: Path, name: str) -> tuple[object, str]:
    return read_object(manifest).get(name), f"{manifest}, {name}"
