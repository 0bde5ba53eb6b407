"""A run under FlowSat's protocol: samples, captions, metadata and references all come from the fMoW tree."""

import json
from collections import Counter
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from runner.assets.sources import checkpoint_from_text, source_from_text
from runner.backends.environments import Environment
from runner.catalog.models import Task
from runner.contract.errors import InputError, some_of
from runner.contract.samples import Sample
from runner.contract.stages import PrepareSettings
from runner.digests import digest_bytes
from runner.progress import say
from runner.results import DroppedSample, Evaluation
from runner.running.job import Job
from runner.running.model import Model, choose_model
from runner.running.samples import Chosen, with_seeds
from runner.scoring.rasters import prepare
from runner.scoring.scorer import AnySet
from runner.scoring.selection import Selection
from runner.sets.fmow import CAPTION_LAYOUT, IMAGE_LAYOUT, Candidate, list_candidates
from runner.sets.fmow.lists import read_categories, read_ids
from runner.sets.model import ImageSet
from runner.sets.runs import list_described
from runner.store import Store

DATASET_OPTIONS = ("fmow_test_root", "caption_root", "ids", "test_gt_mapping", "save_images", "load_guard")
FLOWSAT_OPTIONS = ("noise_group", "uncond_metadata", "text_encoder", "max_caption_len", "no_satclip")
ALL_SAMPLES = 10**7


class FmowJob(Job):
    def __init__(self, store: Store, task: Task, given: dict[str, Any], *, needs_model: bool = True) -> None:
        # FlowSat's script takes 0 or less for all samples, and 0 workers for none beside the main process.
        self._typed_count = given.get("samples")
        if isinstance(self._typed_count, int) and self._typed_count <= 0:
            given = given | {"samples": ALL_SAMPLES}
        super().__init__(store, task, given | {"workers": given.get("workers") or None}, needs_model=needs_model)
        if self.generating.reference:
            raise InputError("The fmow task takes its references from --fmow_test_root.", "Leave out --reference.")
        if self._dataset["load_guard"]:
            say("--load-guard has no effect: a checkpoint must have exactly the model's keys.")
        if (group := self._flowsat["noise_group"]) != (published := task.options["noise_group"].default):
            effect = f"in groups of {group}, not {published}, which gives other images"
            say(
                f"--batch_size is FlowSat's name for --noise-group: it draws FlowSat's noise {effect}. "
                "It does nothing for other models. To change only memory and speed, use --batch-size."
            )
        self._candidates = self._list()

    def _choose_model(self) -> Model:
        self._dataset = {name: self.options.pop(name) for name in DATASET_OPTIONS}
        checkpoint, base = self.options.pop("checkpoint"), self.options.pop("pretrained_sana")
        if checkpoint and (self.generating.model or self.generating.images):
            raise InputError("--checkpoint, --model and --images each say what is evaluated.", "Give one of them.")
        given = checkpoint_from_text(checkpoint) if checkpoint else self.generating.model
        model = choose_model(self.task, given, self.options)
        self._flowsat = {name: self.options[name] for name in FLOWSAT_OPTIONS}
        self._is_flowsat = "base" in model.roles and not self.generating.images
        if base and self._is_flowsat:
            model.roles["base"], model.sources["base"] = "base", source_from_text(base, "--pretrained_sana")
        for name in () if self._is_flowsat else FLOWSAT_OPTIONS:
            del self.options[name]
        return model

    def _select_metrics(self) -> Selection:
        selection = super()._select_metrics()
        if self.scoring.metrics or self._dataset["caption_root"]:
            return selection
        kept = {name: d for name, d in self.task.metrics.items() if name not in selection.needs_prompts}
        return Selection(kept, self.scoring)

    def _list(self) -> list[Candidate]:
        paths = {name: Path(v).expanduser() if isinstance(v, str) and v else None for name, v in self._dataset.items()}
        generates, root, id_list = not self.generating.images, paths["fmow_test_root"], paths["ids"]
        needs_captions = generates or not id_list or bool(self.scorer.selection.needs_prompts)
        if root is None:
            raise InputError("--fmow_test_root is required.", f"It holds {IMAGE_LAYOUT}.")
        if needs_captions and not paths["caption_root"]:
            raise InputError(
                "--caption_root is required: the captions choose the samples, and prompt the model.",
                f"They are expected at {CAPTION_LAYOUT}. With --images and --ids, only CLIP needs them.",
            )
        self._root, captions = root, paths["caption_root"] if needs_captions else None
        ids = read_ids(id_list) if id_list else None
        candidates = list_candidates(root, captions, ids, self.count, with_metadata=generates)
        categories = read_categories(paths["test_gt_mapping"]) if paths["test_gt_mapping"] else {}
        for candidate in candidates:
            metadata = candidate.sample.metadata or {}
            if category := categories.get(metadata["place"].lstrip("0")):
                metadata["category"] = category
        self._check_drops(candidates)
        return candidates

    def _check_drops(self, candidates: list[Candidate]) -> None:
        dropped = [f"{c.sample.id} ({c.problem})" for c in candidates if c.problem]
        if len(dropped) > self.scoring.max_dropped * len(candidates) or len(dropped) == len(candidates):
            raise InputError(
                f"{len(dropped):,} of the {len(candidates):,} samples cannot be used: {some_of(dropped)}.",
                "Repair them, or raise --max-dropped to leave them out.",
            )

    @property
    def has_samples_at_hand(self) -> bool:
        return False

    @property
    def _will_have_reference(self) -> bool:
        return True

    @property
    def planned_images(self) -> int:
        return len(self._candidates) * self.generating.seeds_per_prompt

    @property
    def environments(self) -> list[Environment]:
        return [self.session.environment("geo"), *super().environments]

    @cached_property
    def _prepared(self) -> ImageSet:
        """The references of the samples that are left. This runs the geo stage, before any model is fetched."""
        usable = [candidate for candidate in self._candidates if not candidate.problem]
        listed = list_described(self.session.store, self._root, [c.sample for c in usable], [c.file for c in usable])
        prepared = prepare(
            self.session, listed, PrepareSettings(square=self.options["size"], workers=self.scoring.workers)
        )
        for candidate, sample in zip(usable, prepared.samples, strict=True):
            if sample.content and sample.content.error:
                candidate.problem = f"its image: {sample.content.error}"
        self._check_drops(self._candidates)
        return replace(prepared, samples=[s for s, c in zip(prepared.samples, usable, strict=True) if not c.problem])

    @cached_property
    def _chosen(self) -> Chosen:
        return Chosen([replace(sample, content=None) for sample in self._prepared.samples], has_ids=True)

    @cached_property
    def reference(self) -> AnySet | None:
        return self._prepared if self.scorer.selection.needs_reference else None

    @cached_property
    def _groups(self) -> list[int]:
        """Each remaining sample's noise group. Groups are cut before drops, so a drop shrinks only its own."""
        left = {sample.id for sample in self._prepared.samples}
        return [i // self._flowsat["noise_group"] for i, c in enumerate(self._candidates) if c.sample.id in left]

    @cached_property
    def samples(self) -> list[Sample]:
        repeats = self.generating.seeds_per_prompt
        samples = with_seeds(self._chosen.prompts, self.generating.seed, repeats, self.image_format)
        sizes, seen = Counter(self._groups), Counter[int]()
        for index, group in enumerate(self._groups if self._is_flowsat else ()):
            for sample in samples[index * repeats : (index + 1) * repeats]:
                sample.seed = self.generating.seed + sample.repeat + group
                sample.metadata = (sample.metadata or {}) | {"noise_row": [seen[group], sizes[group]]}
            seen[group] += 1
        return samples

    @property
    def score_settings(self) -> dict[str, Any]:
        """As published, a curve point falls at the end of the group that reaches its count: 5,007 for 5,000."""
        total = len(self._candidates)
        step = max(1000, total // 10)
        is_auto = (self.scoring.curve_at or "").strip().lower() == "auto"
        asked = range(step, total, step) if is_auto else self.scorer.selection.curve_at(total)
        ends = list(accumulate(Counter(self._groups).values()))
        points = {next((end for end in ends if end >= count), ends[-1]) for count in asked} - {ends[-1]}
        return super().score_settings | {"curve_at": sorted(points), "curve_in_order": True}

    @property
    def facts(self) -> dict[str, Any]:
        return super().facts | self._flowsat | {"samples": len(self._candidates)}

    def annotate(self, evaluation: Evaluation) -> None:
        candidates, counts = self._candidates, evaluation.counts
        counts.requested = self.planned_images
        counts.dropped[:0] = [DroppedSample(id=c.sample.id, reason=c.problem) for c in candidates if c.problem]
        evaluation.protocol["preparation"] = {"rule": "flowsat", "size": self.options["size"]}
        if self._is_flowsat:
            evaluation.protocol["sampler"]["noise_groups"] = digest_bytes(json.dumps(self._groups).encode())
        described = [sample.metadata or {} for sample in self._chosen.prompts]
        typed = self.options | self._flowsat | self._dataset
        count = self.count if self._typed_count is None else int(self._typed_count)
        evaluation.extra = {
            "flowsat_protocol_hash": flowsat_hash(typed, count, self.generating.seed),
            "ids_fingerprint": digest_bytes("\n".join(c.file[:-4] for c in candidates).encode())[:12],
            "places": len({metadata["place"] for metadata in described}),
        }
        if left_out := [f"{c.sample.id} ({c.problem})" for c in candidates if c.problem]:
            evaluation.warnings.append(f"Left out: {some_of(left_out, 4)}.")
        if self.count != ALL_SAMPLES and len(candidates) < (self.count or 0):
            evaluation.warnings.append(f"{self.count:,} samples were asked for, and there are {len(candidates):,}.")
        unplaced = sum(not (metadata.get("longitude") or metadata.get("latitude")) for metadata in described)
        if unplaced:
            evaluation.warnings.append(
                f"fMoW's test sidecars have no coordinates: {unplaced:,} of {len(described):,} samples stand at "
                "(0, 0), so they say nothing of geographic conditioning."
            )


def flowsat_hash(options: dict[str, Any], count: int | None, seed: int) -> str:
    """The 12 digits that FlowSat's script prints. They cover the paths as typed, and no content."""
    kept = ("fmow_test_root", "caption_root", "uncond_metadata", "max_caption_len", "dtype", "text_encoder")
    renamed = {"batch_size": "noise_group", "resolution": "size", "num_steps": "steps", "guidance_scale": "guidance"}
    protocol = {
        **{name: options[name] for name in kept},
        **{theirs: options[ours] for theirs, ours in renamed.items()},
        "num_samples": count,
        "seed": seed,
        "clip_model": "openai/clip-vit-base-patch16",
        "metric_backend": "torchmetrics (flowsat.evaluation.eval_common)",
    }
    return digest_bytes(json.dumps(protocol, sort_keys=True).encode())[:12]
