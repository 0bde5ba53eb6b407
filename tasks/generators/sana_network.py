"""SANA's transformer, rearranged for sampling. The weights and modules are diffusers'.

What a stock step repeats is done once: the text's keys and values for each prompt, the time
embedding for the batch, and the first self-attention for both branches of guidance. Activations stay
as (batch, token, channel) throughout, which is channels-last for the convolutions.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tasks.sampling.tensors import finite_rows

# Attention kernels want aligned masks.
TEXT_MULTIPLE = 16
FP16_LIMIT = 65504


@dataclass
class Conditioning:
    """For each block: keys, values and mask; or, for a single token, the constant that attention returns."""

    blocks: list[tuple[Tensor, ...]]
    finite: Tensor


def encode_tokens(encoder: Any, rows: list[list[int]], padding: int) -> tuple[Tensor, Tensor]:
    """Gemma's last hidden states and their mask, padded only to the longest row: it never looks ahead."""
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=padding)
    mask = (torch.arange(ids.shape[1]) < torch.tensor(list(map(len, rows)))[:, None]).to(encoder.device)
    return encoder(ids.to(encoder.device), attention_mask=mask.long(), use_cache=False)[0], mask


class SanaNetwork:
    def __init__(self, transformer: Any) -> None:
        self._model = transformer
        self._self_attend, self._finish_block = _self_attend, _finish_block
        for block in transformer.transformer_blocks:
            block.ff.conv_depth.to(memory_format=torch.channels_last)

    def compile(self) -> None:
        """Block by block: all blocks share one compiled graph, which makes compiling short."""
        self._self_attend = torch.compile(_self_attend, dynamic=False)
        self._finish_block = torch.compile(_finish_block)

    def condition(self, states: Tensor, mask: Tensor) -> Conditioning:
        model = self._model
        text = model.caption_norm(model.caption_projection(states.to(model.dtype))).masked_fill(~mask[..., None], 0)
        attentions = [block.attn2 for block in model.transformer_blocks]
        if text.shape[1] == 1:
            # The softmax over one key is 1 for every query. The empty negative prompt is such a text.
            return Conditioning([(a.to_out[0](a.to_v(text)),) for a in attentions], finite_rows(text))
        padding = -text.shape[1] % TEXT_MULTIPLE
        text, mask = F.pad(text, (0, 0, 0, padding)), F.pad(mask, (0, padding))[:, None, None]
        blocks: list[tuple[Tensor, ...]] = []
        for attention in attentions:
            keys = _normed(attention.norm_k, attention.to_k(text)).unflatten(2, (attention.heads, -1))
            values = attention.to_v(text).unflatten(2, (attention.heads, -1))
            for tensor, length_axis in ((keys, 1), (values, 1), (mask, 3)):
                torch._dynamo.maybe_mark_dynamic(tensor, length_axis)
            blocks.append((keys, values, mask))
        return Conditioning(blocks, finite_rows(text))

    def __call__(
        self,
        latents: Tensor,
        time: Tensor,
        text: Conditioning,
        negative: Conditioning | None = None,
        added_modulation: Tensor | None = None,
    ) -> Tensor:
        """Velocities at one time. With `negative` there are twice as many rows, and its rows come first.

        `added_modulation` has one row for each row of the result, and joins the time's modulation.
        """
        model, patch = self._model, self._model.config.patch_size
        height, width = latents.shape[2] // patch, latents.shape[3] // patch
        branches = [negative, text] if negative else [text]
        tokens = model.patch_embed(latents.to(model.dtype)).contiguous()
        modulation, embedded_time = model.time_embed(time, batch_size=1, hidden_dtype=model.dtype)
        if added_modulation is not None:
            tokens, modulation = tokens.repeat(len(branches), 1, 1), modulation + added_modulation
        for index, block in enumerate(model.transformer_blocks):
            table = block.scale_shift_table[None] + modulation.unflatten(1, (6, -1))
            tokens = self._self_attend(block, tokens, table)
            if len(tokens) < len(branches) * len(latents):
                tokens = tokens.repeat(len(branches), 1, 1)
            tokens = self._finish_block(block, tokens, table, [b.blocks[index] for b in branches], height, width)
        tokens = model.proj_out(model.norm_out(tokens, embedded_time, model.scale_shift_table))
        patches = tokens.reshape(len(tokens), height, width, patch, patch, -1).permute(0, 5, 1, 3, 2, 4)
        return patches.reshape(len(tokens), -1, height * patch, width * patch)


def _normed(norm: Any, values: Tensor) -> Tensor:
    return values if norm is None else norm(values)


def _self_attend(block: Any, tokens: Tensor, table: Tensor) -> Tensor:
    """Linear attention, in float32 as in diffusers: relu(q) (relu(k)ᵀ v) / (relu(q) · Σ relu(k))."""
    attention = block.attn1
    shift, scale, gate = table[:, :3].chunk(3, dim=1)
    normed = torch.addcmul(shift, block.norm1(tokens), 1 + scale)

    def heads(values: Tensor) -> Tensor:
        split = values.unflatten(2, (attention.heads, -1)).transpose(1, 2)
        return split.to(torch.float32, memory_format=torch.contiguous_format)

    queries = heads(_normed(attention.norm_q, attention.to_q(normed)).relu_())
    keys = heads(_normed(attention.norm_k, attention.to_k(normed)).relu_())
    mixed = queries @ (keys.mT @ heads(attention.to_v(normed)))
    mixed = mixed / ((queries * keys.sum(2, keepdim=True)).sum(3, keepdim=True) + 1e-15)
    output = attention.to_out[0](mixed.to(tokens.dtype).transpose(1, 2).flatten(2))
    if output.dtype == torch.float16:
        output = output.clip(-FP16_LIMIT, FP16_LIMIT)
    return torch.addcmul(tokens, gate, output)


def _cross_attend(attention: Any, tokens: Tensor, text: tuple[Tensor, ...]) -> Tensor:
    if len(text) == 1:
        return tokens + text[0]
    keys, values = (tensor.expand(len(tokens), -1, -1, -1).transpose(1, 2) for tensor in text[:2])
    queries = _normed(attention.norm_q, attention.to_q(tokens)).unflatten(2, (attention.heads, -1))
    mixed = F.scaled_dot_product_attention(queries.transpose(1, 2), keys, values, attn_mask=text[2])
    return tokens + attention.to_out[0](mixed.transpose(1, 2).flatten(2))


def _finish_block(
    block: Any, tokens: Tensor, table: Tensor, texts: list[tuple[Tensor, ...]], height: int, width: int
) -> Tensor:
    """Cross-attention for each branch, then the gated convolution."""
    parts = zip(tokens.chunk(len(texts)), texts, strict=True)
    tokens = torch.cat([_cross_attend(block.attn2, part, text) for part, text in parts])
    shift, scale, gate = table[:, 3:].chunk(3, dim=1)
    widen, narrow = block.ff.conv_inverted, block.ff.conv_point
    hidden = F.linear(torch.addcmul(shift, block.norm2(tokens), 1 + scale), widen.weight.flatten(1), widen.bias)
    grid = F.silu(hidden, inplace=True).unflatten(1, (height, width)).permute(0, 3, 1, 2)
    values, gates = block.ff.conv_depth(grid).permute(0, 2, 3, 1).flatten(1, 2).chunk(2, dim=2)
    return torch.addcmul(tokens, gate, F.linear(values * F.silu(gates), narrow.weight.flatten(1)))
