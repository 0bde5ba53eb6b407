"""GenODE's default sequence network ("OTFlow"): a hybrid history encoder and a transformer velocity field.

Attribute names are the checkpoint's keys. All that depends on the history alone is computed once, in `encode`.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

Lowered = BeforeValidator(lambda name: str(name).strip().lower())
KeysAndValues = tuple[Tensor, Tensor]


class Config(BaseModel):
    """The checkpoint's `cfg.data` and `cfg.model`, with GenODE's defaults."""

    model_config = ConfigDict(validate_default=True)

    levels: PositiveInt = 10
    token_dim: PositiveInt = 4
    history_len: PositiveInt = 256
    context_feature_dim: int = 0
    hidden_dim: PositiveInt = 128
    cond_dim: Literal[0] = 0
    ctx_encoder: Annotated[str, Lowered] = "transformer"
    ctx_local_kernel: PositiveInt = 5
    ctx_pool_scales: tuple[int, ...] = (4, 16)
    ctx_heads: PositiveInt = 4
    ctx_layers: PositiveInt = 2
    use_time_gaps: bool = False
    use_time_features: bool = False
    use_res_mlp: Literal[True] = True
    fu_net_type: Annotated[str, Lowered] = "transformer"
    fu_net_layers: PositiveInt = 3
    fu_net_heads: PositiveInt = 4
    rollout_mode: Annotated[str, Lowered] = "autoregressive"
    future_block_len: PositiveInt = 1

    @property
    def horizon(self) -> int:
        return self.future_block_len if self.rollout_mode == "non_ar" else 1

    @property
    def state_dim(self) -> int:
        return self.horizon * self.levels * self.token_dim

    @property
    def time_columns(self) -> int:
        return 2 if self.use_time_features else int(self.use_time_gaps)

    @property
    def history_width(self) -> int:
        return (self.context_feature_dim or self.levels * self.token_dim) + self.time_columns


@dataclass(frozen=True)
class Encoded:
    summary: Tensor
    # For the conditioner's attention, then for each block's.
    memories: list[KeysAndValues]


def _normed_layer(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.LayerNorm(width))


def _group(**parts: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(parts)


class MemoryAttention(nn.MultiheadAttention):
    """Attention over a history's tokens, which all members of its ensemble share."""

    def remember(self, tokens: Tensor) -> KeysAndValues:
        width = self.embed_dim
        keys, values = functional.linear(tokens, self.in_proj_weight[width:], self.in_proj_bias[width:]).chunk(2, -1)
        return self._by_head(keys), self._by_head(values)

    def recall(self, queries: Tensor, memory: KeysAndValues) -> Tensor:
        width = self.embed_dim
        by_history = queries.reshape(len(memory[0]), -1, width)
        projected = functional.linear(by_history, self.in_proj_weight[:width], self.in_proj_bias[:width])
        found = functional.scaled_dot_product_attention(self._by_head(projected), *memory)
        return self.out_proj(found.transpose(1, 2).reshape(queries.shape))

    def _by_head(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)


class HistoryEncoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, kernel = config.hidden_dim, config.ctx_local_kernel
        self.scales = sorted({scale for scale in config.ctx_pool_scales if scale > 1})
        self.in_proj = nn.Linear(config.history_width, width)
        self.local_conv = nn.Conv1d(width, width, kernel, padding=kernel - 1, groups=width)
        self.local_mix = nn.Linear(width, width)
        self.pos = nn.Parameter(torch.zeros(1, config.history_len, width))
        layer = nn.TransformerEncoderLayer(
            width, config.ctx_heads, 4 * width, dropout=0, activation="gelu", batch_first=True, norm_first=True
        )
        self.enc = nn.TransformerEncoder(layer, config.ctx_layers, enable_nested_tensor=False)
        self.out_norm = nn.LayerNorm(width)
        self.summary_pool = _group(score=nn.Linear(width, 1), out=_normed_layer(width, width))
        self.summary_fuse = _normed_layer(2 * width, width)
        self.scale_projs = nn.ModuleList(nn.Linear(width, width) for _ in self.scales)

    def forward(self, history: Tensor) -> tuple[Tensor, Tensor]:
        """The memory tokens, and the summary."""
        length, tokens = history.shape[1], self.in_proj(history)
        local = self.local_conv(tokens.mT)[..., :length].mT
        tokens = tokens + self.local_mix(functional.silu(local)) + self.pos
        future = torch.ones(length, length, dtype=torch.bool, device=history.device).triu(1)
        tokens = self.out_norm(self.enc(tokens, mask=future, is_causal=True))
        weights = self.summary_pool.score(tokens).squeeze(-1).softmax(1)
        pooled = self.summary_pool.out((tokens * weights[..., None]).sum(1))
        coarse = [
            project(tokens[:, length % scale :].unflatten(1, (-1, scale)).mean(2))
            for project, scale in zip(self.scale_projs, self.scales, strict=True)
            if scale <= length
        ]
        return torch.cat([tokens, *coarse], 1), self.summary_fuse(torch.cat([pooled, tokens[:, -1]], -1))


class Modulation(nn.Module):
    """A layer norm whose scale and shift come from the condition."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(width, 2 * width)

    def forward(self, tokens: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.proj(condition)[:, None].chunk(2, -1)
        return scale * functional.layer_norm(tokens, tokens.shape[-1:]) + shift


class FieldBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.adaln_sa, self.adaln_ca, self.adaln_ff = (Modulation(width) for _ in range(3))
        self.self_attn = _group(qkv=nn.Linear(width, 3 * width), out_proj=nn.Linear(width, width))
        self.cross_attn = MemoryAttention(width, heads)
        self.ffn = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(True), nn.Identity(), nn.Linear(4 * width, width))

    def forward(self, tokens: Tensor, condition: Tensor, memory: KeysAndValues, turns: Tensor, fused: bool) -> Tensor:
        tokens = tokens + self._attend(self.adaln_sa(tokens, condition), turns, fused)
        tokens = tokens + self.cross_attn.recall(self.adaln_ca(tokens, condition), memory)
        return tokens + self.ffn(self.adaln_ff(tokens, condition))

    def _attend(self, tokens: Tensor, turns: Tensor, fused: bool) -> Tensor:
        queries, keys, values = self.self_attn.qkv(tokens).unflatten(-1, (3, self.heads, -1)).unbind(2)
        queries, keys = _turned(queries, turns, fused), _turned(keys, turns, fused)
        queries, keys, values = (part.transpose(1, 2) for part in (queries, keys, values))
        if fused:
            mixed = functional.scaled_dot_product_attention(queries, keys, values)
        else:
            mixed = (queries @ keys.mT / math.sqrt(keys.shape[-1])).softmax(-1) @ values
        return self.self_attn.out_proj(mixed.transpose(1, 2).flatten(2))


def _turned(heads: Tensor, turns: Tensor, fused: bool) -> Tensor:
    """Rotary positions: each pair of channels is a point of the plane, and `turns` holds cosines and sines."""
    pairs = heads.unflatten(-1, (-1, 2))
    if fused:
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns)).flatten(-2)
    (x, y), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1).flatten(-2)


class OTFlow(nn.Module):
    def __init__(self, config: Config, *, fused: bool = False) -> None:
        """`fused` kernels are faster, and round otherwise than GenODE's."""
        super().__init__()
        self.config, self.fused = config, fused
        width, heads = config.hidden_dim, config.fu_net_heads

        def square() -> nn.Linear:
            return nn.Linear(width, width)

        time_layers = nn.Sequential(square(), nn.SiLU(), nn.Identity(), square(), nn.SiLU(), nn.Identity(), square())
        attention = MemoryAttention(width, config.ctx_heads)
        self.backbone = _group(
            context_encoder=HistoryEncoder(config),
            summary_proj=square(),
            conditioner=_group(t_mlp=_group(net=time_layers)),
            x_proj=nn.Linear(config.state_dim, width),
            cross=_group(q_proj=square(), attn=attention, out=_normed_layer(width, width)),
            fusion_gate=nn.Sequential(nn.Linear(3 * width, width), nn.SiLU(), square()),
        )
        self.v_cond_proj = _group(
            in_proj=nn.Linear(3 * width, width),
            blocks=nn.ModuleList(_group(norm=nn.LayerNorm(width), fc1=square(), fc2=square()) for _ in range(2)),
            out_proj=square(),
            out_norm=nn.LayerNorm(width),
        )
        self.v_net = _group(
            in_proj=nn.Linear(config.token_dim, width),
            blocks=nn.ModuleList(FieldBlock(width, heads) for _ in range(config.fu_net_layers)),
            out_adaln=Modulation(width),
            out_proj=nn.Linear(width, config.token_dim),
        )
        self.register_buffer("frequencies", torch.linspace(0, math.log(1000), width // 2).exp(), persistent=False)
        rates = 1 / 10000.0 ** (torch.arange(0, width // heads, 2).float() / (width // heads))
        angles = torch.outer(torch.arange(config.state_dim // config.token_dim).float(), rates)
        self.register_buffer("angles", angles[:, None], persistent=False)

    def encode(self, history: Tensor) -> Encoded:
        tokens, summary = self.backbone.context_encoder(history)
        attentions = [self.backbone.cross.attn, *(block.cross_attn for block in self.v_net.blocks)]
        return Encoded(self.backbone.summary_proj(summary), [attention.remember(tokens) for attention in attentions])

    def forward(self, x: Tensor, u: Tensor, encoded: Encoded) -> Tensor:
        """`x` holds the members of the first history, then those of the next. `u` has one row, or one for each."""
        condition, field = self._condition(x, u, encoded), self.v_net
        tokens = field.in_proj(x.unflatten(1, (-1, self.config.token_dim)))
        turns = torch.stack([self.angles.cos(), self.angles.sin()], -1)
        for block, memory in zip(field.blocks, encoded.memories[1:], strict=True):
            tokens = block(tokens, condition, memory, turns, self.fused)
        return field.out_proj(field.out_adaln(tokens, condition)).flatten(1)

    def _condition(self, x: Tensor, u: Tensor, encoded: Encoded) -> Tensor:
        parts, mixer = self.backbone, self.v_cond_proj
        phases = u * self.frequencies * 2 * math.pi
        time = parts.conditioner.t_mlp.net(torch.cat([phases.sin(), phases.cos()], -1)).expand(len(x), -1)
        summary = encoded.summary.repeat_interleave(len(x) // len(encoded.summary), 0)
        query = parts.x_proj(x) + time
        local = parts.cross.out(parts.cross.attn.recall(parts.cross.q_proj(query), encoded.memories[0]))
        gate = parts.fusion_gate(torch.cat([query, local, summary], -1)).sigmoid()
        condition = functional.silu(mixer.in_proj(torch.cat([gate * local + (1 - gate) * summary, summary, time], -1)))
        for block in mixer.blocks:
            condition = condition + block.fc2(functional.silu(block.fc1(block.norm(condition))))
        return mixer.out_norm(mixer.out_proj(condition))
