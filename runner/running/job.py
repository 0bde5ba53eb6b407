"""One `run` command, checked: its task, options, model, samples, reference and scorer.

Making a job downloads nothing, so that a wrong option or path costs nothing.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.backends.environments import Environment
from runner.catalog import look_up
from runner.catalog.models import Task
from runner.clocks import time_grid
from runner.contract.errors import InputError, ResourceError
from runner.contract.samples import Sample
from runner.digests import digest_json
from runner.options import Generating, Scoring, Setup, Spreading, flag_name, refuse_unknown, take
from runner.results import Evaluation
from runner.running.model import Model, choose_model
from runner.running.samples import Chosen, choose_prompts, find_source, matching_images, with_seeds
from runner.running.task_options import take_task_options
from runner.scoring.scorer import AnySet, Scorer
from runner.scoring.selection import Selection, parse_metrics
from runner.session import Session
from runner.sets import open_set
from runner.sets.containers import list_containers
from runner.sets.model import ImageSet
from runner.store import Store

DEFAULT_SIZE = 512


class Job:
    def __init__(self, store: Store, task: Task, given: dict[str, Any], *, needs_model: bool = True) -> None:
        self.task = task
        given = task.defaults | {name: value for name, value in given.items() if value is not None}
        setup, self.scoring, self.generating = (
            take(Setup, given),
            take(Scoring, given),
            take(Generating, given),
        )
        spreading = take(Spreading, given)
        self.options = take_task_options(self.task, given)
        refuse_unknown(given)
        self._resolve_clock()
        self.count = self.generating.samples or self.task.samples
        self.source = find_source(self.task, self.generating.prompts)
        self.model = self._choose_model()
        if self.generating.images and self.generating.model:
            raise InputError("--images takes the place of a model.", "Leave out --model or --images.")
        if needs_model and not self.generating.images:
            self._require_model()
        self.session = Session(store, setup, self.model.sources, spreading)
        if task.reference:
            look_up("asset", task.reference, self.session.assets.known)
        self.image_format = self.source.named.image_format if self.source.named else "png"
        self._given_reference = open_set(store, self.generating.reference) if self.generating.reference else None
        self._given_images = open_set(store, self.generating.images) if self.generating.images else None
        if self.reference_options and self.generating.seeds_per_prompt > 1:
            raise InputError("This task pairs each image with its own noise.", "Raise --samples instead.")
        self.scorer = Scorer(self.session, self._select_metrics(), **self._reference_decoding())
        if needs_model and self.has_samples_at_hand:
            self._check_sets()

    def _require_model(self) -> None:
        if not ("model" in self.model.roles or self.task.generate.command):
            raise InputError(f"The task {self.task.name} has no default model.", "Pass --model, or --images.")
        for name, option in self.task.options.items():
            if option.required and name not in self.model.roles and not self.model.adapter:
                raise InputError(f"The task {self.task.name} needs {flag_name(name)}.", f"Pass it. {option.help}")

    def _resolve_clock(self) -> None:
        clock, solver = self.options.pop("clock", None), self.options.pop("solver", None)
        if solver and not clock:
            raise InputError("--solver takes its steps from a clock.", "Pass --clock too, such as --clock uniform.")
        if clock and (not self.options.get("steps") or self.options.get("scheduler", "default") != "default"):
            raise InputError("--clock needs --steps, and takes the place of --scheduler.", "Use --solver with it.")
        if clock:
            # The solvers that are not flow solvers call the network once a step, as Euler does.
            counted_as = solver if solver in ("heun", "midpoint_rk2") else "euler"
            self.options |= {"time_grid": time_grid(clock, self.options["steps"], counted_as)}
            self.options |= {"solver": solver} if solver else {}

    def _choose_model(self) -> Model:
        return choose_model(self.task, self.generating.model, self.options)

    @property
    def has_samples_at_hand(self) -> bool:
        reference = self._reference_asset
        return not self.source.needs_download and (not reference or self.session.assets.is_present(reference))

    @property
    def _reference_asset(self) -> str | None:
        """The prompt set's or the task's own reference, where it is the one that a metric will read."""
        if self._given_reference or not self.scorer.selection.needs_reference:
            return None
        return (self.source.named and self.source.named.reference) or self.task.reference

    @property
    def planned_images(self) -> int:
        """As far as it is known without downloading or preparing anything."""
        if self.has_samples_at_hand or not self.source.named:
            return len(self.samples)
        return (self.count or self.source.named.count or 0) * self.generating.seeds_per_prompt

    @property
    def score_settings(self) -> dict[str, Any]:
        # Blank images were counted while generating, where a safety checker's can be told apart.
        return {} if self.finished_images else {"max_blank": 1}

    @property
    def facts(self) -> dict[str, Any]:
        """What a published figure's `when` is compared with."""
        model = self.model.roles.get("model")
        is_default = model in self.task.generate.assets.values() and model not in self.session.assets.supplied
        return self.options | {
            "model": model if is_default and not self.finished_images else "another",
            "lora": "lora" in self.model.roles,
            "clock": "time_grid" in self.options,
            "prompts": self.source.name,
            "samples": len(self._chosen.prompts),
            "seed": self.generating.seed,
            "fid_protocol": self.scoring.fid_protocol,
        }

    def annotate(self, evaluation: Evaluation) -> None:
        """A dataset adds what only it knows."""

    @property
    def settings(self) -> dict[str, Any]:
        """What was asked for, as far as it is known without the assets."""
        named = ("seed", "seeds_per_prompt")
        asked = {name: getattr(self.generating, name) for name in named} | {"samples": self.count}
        return {"task": self.task.name, **asked, **self.options}

    @property
    def reference_options(self) -> dict[str, Any] | None:
        """The options that change for a reference from the model itself."""
        changes = self.task.generate.reference_from
        if not changes or self._given_reference or self._given_images:
            return None
        return {name: self.options[source] for name, source in changes.items()}

    def _select_metrics(self) -> Selection:
        if named := parse_metrics(self.scoring.metrics, self.task.metrics):
            return Selection(named, self.scoring)
        offered = Selection(self.task.metrics, self.scoring)
        unusable = [] if self._will_have_reference else offered.needs_reference
        if self._given_reference and not isinstance(self._given_reference, ImageSet):
            serves = {"moments", "features" if self._given_reference.feature_count else None}
            unusable = [name for name in offered.needs_reference if offered.metrics[name].reference not in serves]
        # A task with nothing else to report asks for the reference.
        usable = {name: d for name, d in self.task.metrics.items() if name not in unusable}
        return Selection(usable if usable and not self.task.match_reference else self.task.metrics, self.scoring)

    @property
    def _will_have_reference(self) -> bool:
        in_same_file = self.source.file is not None and self.source.file.suffix.lower() == ".parquet"
        comes_along = self.task.reference or self.source.brings_reference or in_same_file
        return bool(self._given_reference or self.reference_options or comes_along)

    def _reference_decoding(self) -> dict[str, int | None]:
        named = self.source.named
        return {
            "jpeg_quality": self.task.reference_jpeg_quality or (named.reference_jpeg_quality if named else None),
            "fit": self.options.get("size") or DEFAULT_SIZE if named and named.fit_reference else None,
        }

    @cached_property
    def _chosen(self) -> Chosen:
        return choose_prompts(self.session, self.source, self.count)

    @cached_property
    def samples(self) -> list[Sample]:
        seed, repeats = self.generating.seed, self.generating.seeds_per_prompt
        return with_seeds(self._chosen.prompts, seed, repeats, self.image_format)

    @cached_property
    def finished_images(self) -> ImageSet | None:
        if self._given_images is None:
            return None
        if not isinstance(self._given_images, ImageSet):
            raise InputError("--images names a statistics file.", "Use `runner score` for those.")
        return matching_images(self._given_images, self.samples, "generated")

    @cached_property
    def reference(self) -> AnySet | None:
        if not self.scorer.selection.needs_reference:
            return None
        found = self._given_reference or self._chosen.images
        if found is None and self._reference_asset:
            found = self._open_asset(self._reference_asset)
        is_matched = self.task.match_reference or self.source.brings_reference and not self._given_reference  # noqa: RUF021
        if isinstance(found, ImageSet) and is_matched and self._chosen.has_ids:
            return matching_images(found, self._chosen.prompts, "reference")
        return found

    def _open_asset(self, name: str) -> AnySet:
        if path := self.session.assets.local_path(name):
            return open_set(self.session.store, path)
        asset = self.session.assets.require([name])[name]
        return list_containers(self.session.store, Path(next(iter(asset.files))), [asset.file], as_named=True)

    def _check_sets(self) -> None:
        planned = ImageSet(Path("this run"), self.samples)
        own = replace(planned, samples=self._chosen.prompts) if self.reference_options else None
        self.scorer.check(self.finished_images or planned, self.reference or own, both_ways=False)

    def check_gpu_memory(self) -> None:
        self.scorer.check_gpu_memory()
        have = self.session.hardware.memory
        if have and not self._given_images and (need := self.model_gpu_bytes()) > have:
            raise ResourceError(
                f"The model needs about {need / 1e9:.0f} GB of GPU memory, and {self.session.hardware.name} has "
                f"{have / 1e9:.0f} GB.",
                "Choose a smaller --model (the default of --task sd15 needs the least), a half-precision --dtype, "
                "or --device cpu.",
            )

    def model_gpu_bytes(self) -> float:
        """The weights, and one image's working memory. For other models than the task's, by their files."""
        stage, is_full = self.task.generate, self.options.get("dtype") == "fp32"
        weights = 1e9 * stage.gpu_gigabytes * (2 if is_full else 1)
        if self.generating.model and "base" not in self.model.roles:
            sizes = {} if self.model.adapter else self.session.assets.sizes("model") or {}
            # Files that do not say otherwise are taken to hold float32, so this errs low.
            is_half = {name: ".fp16" in name or ".bf16" in name for name in sizes}
            weights = sum(size * (2 if is_half[name] else 1) for name, size in sizes.items()) / (1 if is_full else 2)
        return weights + self.gpu_bytes_per_image

    @property
    def relative_area(self) -> float:
        return float((self.options.get("size") or DEFAULT_SIZE) / DEFAULT_SIZE) ** 2

    @property
    def gpu_bytes_per_image(self) -> float:
        doubling = 2 if self.options.get("dtype") == "fp32" else 1
        return 1e9 * self.task.generate.gpu_gigabytes_per_image * self.relative_area * doubling

    @property
    def asset_names(self) -> list[str]:
        return [
            *([] if self._given_images else self.model.roles.values()),
            *self.scorer.selection.asset_names,
        ]

    @property
    def set_asset_names(self) -> list[str]:
        """The downloads of prompts and references, as far as they can be told beforehand."""
        if not (named := self.source.named):
            return [self._reference_asset] if self._reference_asset else []
        per_shard = (named.count or 1) // max(len(named.shards), 1)
        shards = named.shards[: -(-self.count // per_shard)] if self.count else named.shards
        return [name for name in (named.asset, self._reference_asset, *shards) if name]

    @property
    def environments(self) -> list[Environment]:
        generator = [] if self._given_images else [self.model.environment(self.session)]
        return [*generator, self.scorer.environment, *([self.session.environment("geo")] if self._maps_rasters else [])]

    @property
    def _maps_rasters(self) -> bool:
        found = self._given_reference if self.scorer.selection.needs_reference else None
        samples = found.samples if isinstance(found, ImageSet) and (self.scoring.stretch or self.scoring.bands) else []
        return any(sample.content and sample.content.is_tiff for sample in samples)

    def provide(self) -> None:
        if not self.has_samples_at_hand and not self.session.setup.offline:
            self._check_sets()  # Before the models: the set may turn out too small.
        sets = [name for name in self.set_asset_names if not self.session.assets.local_path(name)]
        self.session.provide([*sets, *self.asset_names], self.environments)
        self._check_sets()
        self.reference = self.reference and self.scorer.with_rasters_prepared(self.reference)

    def describe_samples(self) -> dict[str, Any]:
        prompts = self._chosen.prompts
        return {
            "count": len(prompts),
            "prompts": digest_json([(s.id, s.prompt, (s.metadata or {}) | {"category": None}) for s in prompts]),
            "seed": self.generating.seed,
            "seeds_per_prompt": self.generating.seeds_per_prompt,
        }

    def scoring_plan(self) -> dict[str, Any]:
        return self.scorer.plan() | {"reference": self.reference and self.reference.identity}
