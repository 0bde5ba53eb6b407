"""ImageReward (Xu et al. 2023) through the `image-reward` package's model, in batches and loaded strictly."""

from collections.abc import Sequence
from unittest.mock import Mock, patch

import torch
from transformers import BertTokenizer
from transformers.modeling_utils import no_init_weights

from runner.contract.stages import Extraction
from tasks.data.views import Cropped
from tasks.extraction.extractor import Extractor, Item
from tasks.metrics.packages import import_alone
from tasks.stage import Stage
from tasks.weights import SUFFIXES, load_exactly, loading, read_tensors

TOKENS = 35
CLIP_NORMALISATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
BARE_PACKAGES = ("ImageReward", "ImageReward.models")


class ImageReward(Extractor):
    view = Cropped(224, 224, rounded=True)
    gpu_batch = 64

    def __init__(self, stage: Stage, spec: Extraction, device: torch.device) -> None:
        super().__init__(stage, spec, device)
        asset, vocabulary = spec.assets["model"], spec.assets["tokenizer"]
        package, blip, vit = (
            import_alone(f"ImageReward.{name}", skipping=BARE_PACKAGES)
            for name in ("ImageReward", "models.BLIP.blip", "models.BLIP.vit")
        )
        with loading(vocabulary):
            self._tokenizer = BertTokenizer.from_pretrained(stage.asset(vocabulary), split_special_tokens=True)
        # The package asks the Hub for its tokenizer by name, and draws weights that we replace.
        with (
            loading(asset),
            patch.object(blip, "BertTokenizer", Mock(from_pretrained=lambda _: self._tokenizer)),
            patch.object(vit, "trunc_normal_"),
            no_init_weights(),
        ):
            model = package.ImageReward(med_config=stage.asset(asset) / "med_config.json", device=device)
        load_exactly(model, read_tensors(stage.asset_file(asset, *SUFFIXES), asset), asset)
        self.model = model.to(device).eval()

    def __call__(self, items: Sequence[Item]) -> torch.Tensor:
        options = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
        tokens = self._tokenizer([item.prompt for item in items], **options).to(self.device)
        pixels = self.normalised(items, *CLIP_NORMALISATION)
        return self.model.score_gard(tokens.input_ids, tokens.attention_mask, pixels)

    def truncated(self, prompts: list[str]) -> list[bool]:
        return [len(ids) > TOKENS for ids in self._tokenizer(prompts, verbose=False).input_ids]


load = ImageReward
