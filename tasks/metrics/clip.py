"""CLIP's projected embeddings of images and of prompts. Both towers come from one loaded model."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoTokenizer, CLIPModel

from runner.contract.stages import Extraction
from tasks.data.views import Processor
from tasks.extraction.extractor import Extractor, Item
from tasks.stage import Stage
from tasks.weights import from_pretrained, loading


def _model(stage: Stage, asset: str, device: torch.device) -> Any:
    return stage.keep(asset, lambda: from_pretrained(CLIPModel, stage.asset(asset), asset).to(device))


class ClipImage(Extractor):
    def __init__(self, stage: Stage, spec: Extraction, device: torch.device) -> None:
        super().__init__(stage, spec, device)
        asset = spec.assets["model"]
        self._model = _model(stage, asset, device)
        with loading(asset):
            self._processor = Processor.read(stage.asset(asset))
        self.view = self._processor.view

    def __call__(self, items: Sequence[Item]) -> torch.Tensor:
        pixels = self.normalised(items, self._processor.mean, self._processor.deviation)
        return self._model.visual_projection(self._model.vision_model(pixel_values=pixels).pooler_output)


class ClipText(Extractor):
    gpu_batch = 256

    def __init__(self, stage: Stage, spec: Extraction, device: torch.device) -> None:
        super().__init__(stage, spec, device)
        asset = spec.assets["model"]
        self._model = _model(stage, asset, device)
        self._limit = self._model.config.text_config.max_position_embeddings
        with loading(asset):
            # A prompt that spells out the end token must not end there.
            self._tokenizer = AutoTokenizer.from_pretrained(stage.asset(asset), split_special_tokens=True)

    def __call__(self, items: Sequence[Item]) -> torch.Tensor:
        # Cut in the tokenizer, which keeps the end token that the embedding is read from.
        options = {"padding": True, "truncation": True, "max_length": self._limit, "return_tensors": "pt"}
        tokens = self._tokenize([item.prompt for item in items], **options).to(self.device)
        text = self._model.text_model(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask)
        return self._model.text_projection(text.pooler_output)

    def truncated(self, prompts: list[str]) -> list[bool]:
        return [len(ids) > self._limit for ids in self._tokenize(prompts, verbose=False).input_ids]

    def _tokenize(self, prompts: list[str], **options: Any) -> Any:
        return self._tokenizer([self.spec.options.get("prefix", "") + prompt for prompt in prompts], **options)


def load(stage: Stage, spec: Extraction, device: torch.device) -> Extractor:
    return (ClipText if spec.reads == "prompt" else ClipImage)(stage, spec, device)
