"""VQAScore (Lin et al. 2024) through the `t2v-metrics` package's CLIP-FlanT5, in batches and loaded strictly.

The score is exp(−mean cross-entropy) of the answer's two tokens, "Yes" and the end token.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import CLIPModel

from runner.contract.stages import Extraction
from tasks.data.views import Processor
from tasks.extraction.extractor import Extractor, Item
from tasks.metrics.packages import import_alone
from tasks.stage import Stage
from tasks.weights import from_pretrained, loading

MODELS = "t2v_metrics.models.vqascore_models"


class Vqa(Extractor):
    may_use_half = False
    cpu_batch = 2
    gpu_batch = 16

    def __init__(self, stage: Stage, spec: Extraction, device: torch.device) -> None:
        super().__init__(stage, spec, device)
        self._package = package = import_alone(f"{MODELS}.clip_t5_model", skipping=("t2v_metrics", MODELS))
        self._image_token = import_alone("t2v_metrics.constants", skipping=()).IMAGE_TOKEN_INDEX
        tower = stage.asset(spec.assets["tower"])
        with loading(spec.assets["tower"]):
            self._processor = Processor.read(tower)
        self.view = replace(self._processor.view, padding=tuple(int(mean * 255) for mean in self._processor.mean))
        with loading(spec.assets["tokenizer"]):
            self._tokenizer, model, _ = package.load_pretrained_model(
                SimpleNamespace(from_pretrained=self._load_strictly),
                package.ModelArguments(),
                model_path=stage.asset(spec.assets["model"]),
                tokenizer_path=stage.asset(spec.assets["tokenizer"]),
                model_max_length=package.CONTEXT_LEN,
                device=device,
            )
        # The weights are bfloat16 by definition. Only CUDA computes in it, as in the package.
        self._in_bfloat16 = device.type == "cuda"
        self.fixed_precision = "bfloat16" if self._in_bfloat16 else "float32"
        self.model = model if self._in_bfloat16 else model.float()
        self._answer = self._tokenizer(package.default_answer_template, return_tensors="pt").input_ids.to(device)

    def _load_strictly(self, folder: Path, **_: Any) -> Any:
        asset, tower = self.spec.assets["model"], self.spec.assets["tower"]
        # The package loads the tower leniently, and uses it wherever the checkpoint has none of its own.
        from_pretrained(CLIPModel, self.stage.asset(tower), tower)
        model_class = self._package.CLIPT5ForConditionalGeneration
        with loading(asset):
            config = model_class.config_class.from_pretrained(folder)
        config.mm_vision_tower = str(self.stage.asset(tower))
        return from_pretrained(
            model_class,
            folder,
            asset,
            optional=lambda key: key.startswith("vision_tower.") or key == "embed_tokens.weight",
            config=config,
            torch_dtype=torch.bfloat16,
        )

    def _question(self, prompt: str) -> list[int]:
        """Only the template's own `<image>` is the image, and special tokens in the prompt stay text."""
        package = self._package
        text = package.format_question(package.default_question_template.format(prompt), "t5_chat")
        before, after = text.split(package.DEFAULT_IMAGE_TOKEN, 1)
        pieces = [self._tokenizer(part, verbose=False).input_ids for part in (before, self._as_text(after))]
        return [*pieces[0], self._image_token, *pieces[1]]

    def _as_text(self, text: str) -> str:
        """T5 has no piece for `<`, which it reads as unknown; so does it `‹`, which starts no special token."""
        for token in self._tokenizer.all_special_tokens:
            text = text.replace(token, f"‹{token[1:]}")
        return text

    def __call__(self, items: Sequence[Item]) -> torch.Tensor:
        questions = [torch.tensor(self._question(item.prompt)[: self._package.CONTEXT_LEN]) for item in items]
        padding = self._tokenizer.pad_token_id
        ids = torch.nn.utils.rnn.pad_sequence(questions, batch_first=True, padding_value=padding).to(self.device)
        labels = self._answer.repeat(len(items), 1)
        pixels = self.normalised(items, self._processor.mean, self._processor.deviation)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._in_bfloat16):
            logits = self.model(input_ids=ids, attention_mask=ids != padding, labels=labels, images=pixels).logits
        return torch.nn.functional.cross_entropy(logits.float().mT, labels, reduction="none").mean(1).neg().exp()

    def truncated(self, prompts: list[str]) -> list[bool]:
        return [len(self._question(prompt)) > self._package.CONTEXT_LEN for prompt in prompts]


load = Vqa
