"""Strict loading. A missing, unexpected or misshapen tensor is refused by name, and no pickle is run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from runner.contract.errors import IntegrityError, RunnerError, some_of

SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")
# Constant buffers that some library versions save and others rebuild.
BOOKKEEPING = ("position_ids", "num_batches_tracked")

Tensors = dict[str, torch.Tensor]


@contextmanager
def loading(asset: str) -> Iterator[None]:
    """Turn a library's failure to load into one that names the asset."""
    try:
        yield
    except (RunnerError, MemoryError, torch.OutOfMemoryError, ModuleNotFoundError):
        raise
    except Exception as error:
        raise _refusal(asset, f"cannot be loaded: {' '.join(str(error).split())[:500]}") from error


def read_tensors(path: Path, asset: str) -> Tensors:
    with loading(asset):
        if path.suffix == ".safetensors":
            return dict(load_file(path))
        state = torch.load(path, map_location="cpu", weights_only=True)
        return dict(state.get("state_dict", state))


def check_keys(asset: str, **problems: Iterable[str]) -> None:
    named = {kind: sorted(k for k in keys if not k.endswith(BOOKKEEPING)) for kind, keys in problems.items()}
    if said := "; ".join(f"{kind}: {some_of(keys)}" for kind, keys in named.items() if keys):
        raise _refusal(asset, f"does not fit its model. Weights {said}")


def load_exactly(module: torch.nn.Module, tensors: Tensors, asset: str) -> None:
    """The module takes the tensors themselves, so it may have been built without values."""
    expected = module.state_dict()
    check_keys(
        asset,
        missing=expected.keys() - tensors.keys(),
        unexpected=tensors.keys() - expected.keys(),
        misshapen=(key for key in expected.keys() & tensors.keys() if expected[key].shape != tensors[key].shape),
    )
    typed = {key: tensor.to(expected[key].dtype) for key, tensor in tensors.items() if key in expected}
    module.load_state_dict(typed, strict=False, assign=True)


def from_pretrained(
    model_class: Any,
    folder: Path,
    asset: str,
    *,
    optional: Callable[[str], bool] | None = None,
    **options: Any,
) -> Any:
    """A transformers or diffusers model. Left alone, both fill missing weights with random ones."""
    with loading(asset):
        model, report = model_class.from_pretrained(folder, output_loading_info=True, local_files_only=True, **options)
    check_keys(
        asset,
        missing=(key for key in report["missing_keys"] if not (optional and optional(key))),
        unexpected=report["unexpected_keys"],
        misshapen=(mismatch[0] for mismatch in report["mismatched_keys"]),
    )
    return model.eval()


def _refusal(asset: str, problem: str) -> IntegrityError:
    return IntegrityError(
        f"The asset {asset} {problem.rstrip('.')}.",
        "Check that it is the right model and is whole. `runner assets fetch NAME` fetches a damaged one again.",
    )
