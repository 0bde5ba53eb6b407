"""A diffusers pipeline from a snapshot or a single checkpoint, loaded strictly, component by component."""

import json
import re
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import diffusers
import torch

from runner.contract.errors import InputError
from tasks.generators.lora import merge_lora
from tasks.sampling.schedulers import choose_scheduler
from tasks.stage import Stage
from tasks.weights import SUFFIXES, Tensors, check_keys, from_pretrained, loading

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
VARIANT = re.compile(r"\.(fp16|bf16)[.-]")


def load_pipeline(stage: Stage, options: dict[str, Any], device: torch.device) -> Any:
    is_checkpoint = "base" in stage.request.assets
    folder = stage.asset("base" if is_checkpoint else "model")
    if not (folder / "model_index.json").exists():
        raise InputError("The model has no model_index.json.", "Give a diffusers snapshot, a checkpoint or a .py file.")
    with loading("model"):
        index = json.loads((folder / "model_index.json").read_text())
        pipeline_class = getattr(diffusers, index["_class_name"])
    parts = {name: part for name, part in index.items() if isinstance(part, list)}
    if "safety_checker" in parts and not options.get("safety_checker"):
        parts |= {"safety_checker": [None, None], "feature_extractor": [None, None]}
    elif options.get("safety_checker") and (is_checkpoint or not parts.get("safety_checker", [None])[0]):
        raise InputError("This model has no safety checker.", "Leave out --safety-checker.")
    dtypes = _dtypes(index, folder, options.get("dtype", "auto"), device)
    absent = {name: None for name, part in parts.items() if part[0] is None}

    if is_checkpoint and hasattr(pipeline_class, "from_single_file"):
        pipeline = _from_checkpoint(pipeline_class, stage, config=str(folder), torch_dtype=dtypes["unet"], **absent)
    else:
        networks = {}
        for name, (library, class_name) in parts.items():
            part_class = None if name in absent else _part_class(library, class_name)
            if is_checkpoint and name == "transformer":
                config = {"config": str(folder), "subfolder": name, "torch_dtype": dtypes[name]}
                networks[name] = _from_checkpoint(part_class, stage, **config)
            elif part_class and issubclass(part_class, torch.nn.Module):
                networks[name] = load_network(part_class, folder / name, dtypes[name])
        with loading("model"):
            pipeline = pipeline_class.from_pretrained(folder, local_files_only=True, **networks, **absent)
    pipeline.scheduler = choose_scheduler(pipeline.scheduler, options.get("scheduler", "default"))
    pipeline.set_progress_bar_config(disable=True)
    pipeline.to(device)
    if "lora" in stage.request.assets:
        merge_lora(pipeline, stage.asset_file("lora", *SUFFIXES), options.get("lora_scale", 1.0))
    return pipeline


def _dtypes(index: dict[str, Any], folder: Path, asked: str, device: torch.device) -> dict[str, torch.dtype]:
    is_sana = index["_class_name"].startswith("Sana")
    if asked != "auto":
        dtype = DTYPES[asked]
    elif device.type == "cpu":
        dtype = torch.float32
    else:
        dtype = torch.float16 if "unet" in index or (is_sana and _sana_takes_fp16(folder)) else torch.bfloat16
    # Gemma-2 and SANA's autoencoder overflow in fp16.
    others = torch.bfloat16 if is_sana and dtype == torch.float16 else dtype
    return dict.fromkeys(index, others) | {"unet": dtype, "transformer": dtype}


def _sana_takes_fp16(folder: Path) -> bool:
    """SANA 1.5 (which normalises queries and keys) and the snapshots stored as bf16 were trained in bf16."""
    from safetensors import safe_open

    if json.loads((folder / "transformer" / "config.json").read_text()).get("qk_norm"):
        return False
    for path in (folder / "transformer").glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            sample = file.get_tensor(max(file.keys(), key=lambda key: key.endswith("to_q.weight")))
        return not torch.equal(sample.bfloat16().to(sample.dtype), sample)
    return True


def _part_class(library: str, name: str) -> Any:
    """None for a name that this release has dropped, such as an old tokenizer's, which diffusers then maps."""
    with loading("model"):
        home = library if library in ("diffusers", "transformers") else f"diffusers.pipelines.{library}"
        return getattr(import_module(home), name, None)


def load_network(network_class: Any, folder: Path, dtype: torch.dtype) -> Any:
    options: dict[str, Any] = {"torch_dtype": dtype}
    if variant := next(filter(None, (VARIANT.search(path.name) for path in folder.glob("*"))), None):
        options["variant"] = variant[1]
    if network_class.__name__.startswith("Gemma2"):
        options["attn_implementation"] = "eager"  # The default has given NaN in bf16, and skips soft-capping.
    return from_pretrained(network_class, folder, f"model ({folder.name})", **options)


def _from_checkpoint(loaded_class: Any, stage: Stage, **options: Any) -> Any:
    """diffusers converts the keys and then takes whatever fits, so the check goes between the two."""
    from diffusers.loaders import single_file_model, single_file_utils
    from diffusers.models.model_loading_utils import load_model_dict_into_meta

    def checked(network: Any, tensors: Tensors, *arguments: Any, **more: Any) -> Any:
        expected = network.state_dict().keys()
        check_keys("model", missing=expected - tensors.keys(), unexpected=tensors.keys() - expected)
        return load_model_dict_into_meta(network, tensors, *arguments, **more)

    with (
        loading("model"),
        patch.object(single_file_model, "load_model_dict_into_meta", checked),
        patch.object(single_file_utils, "load_model_dict_into_meta", checked),
    ):
        return loaded_class.from_single_file(
            str(stage.asset_file("model", *SUFFIXES)), local_files_only=True, **options
        )
