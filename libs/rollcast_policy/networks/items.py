"""Encoders for padded observations: sets, graphs and text. No weight or output depends on the padding."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollcast_policy.compiler.graph import rough
from rollcast_policy.networks.inputs import number_columns
from rollcast_policy.networks.layers import Dense
from rollcast_policy.networks.trimming import trimmed
from rollcast_proto.config import PolicyConfig
from rollcast_proto.spaces import Part

NOWHERE = -1e9
"""The logit or attention score of a padding position."""
_TRIGRAMS = 4093  # a prime
_TEXT_WIDTH = 32


def pooled(features: Tensor, present: Tensor) -> Tensor:
    """Pool non-negative `features` [B, N, W] into [B, 2W + 1]: their mean, maximum and log count."""
    count, kept = present.sum(1), features * present
    return torch.cat([kept.sum(1) / count.clamp(min=1), kept.amax(1), (count + 1).log()], 1)


class Embeddings(nn.Module):
    """Embeds indices [..., K] as [..., K, width]. With `shared`, all K use one table, as tokens do."""

    firsts: Tensor

    def __init__(self, sizes: Sequence[int], width: int, shared: bool, deviation: float) -> None:
        super().__init__()
        self.table = nn.Parameter(deviation * torch.randn(max(sizes) if shared else sum(sizes), width))
        firsts = np.zeros(len(sizes), np.int64) if shared else np.cumsum([0, *sizes[:-1]])
        self.register_buffer("firsts", torch.from_numpy(firsts), persistent=False)

    def forward(self, choices: Tensor) -> Tensor:
        rows = choices.long() + self.firsts
        return self.table.index_select(0, rows.flatten()).view(*rows.shape, self.table.shape[1])


class _Fields(nn.Module):
    """The first layer for an item's continuous and discrete fields, before its activation."""

    def __init__(self, part: Part, width: int) -> None:
        super().__init__()
        self._numbers = number_columns(part)
        sizes = [size for field in part.fields if field.kind == "choice" for size in field.sizes]
        count = self._numbers.stop - self._numbers.start
        self.numbers = Dense(count, width, gain=max(1.0, math.sqrt(width / count) / 2)) if count else None
        self.choices = Embeddings(sizes, width, shared=False, deviation=0.5) if sizes else None

    def forward(self, rows: Tensor) -> Tensor | float:
        total = 0.0 if self.numbers is None else self.numbers(rows[..., self._numbers].contiguous())
        return total if self.choices is None else total + self.choices(rows[..., self._numbers.stop :]).sum(2)


class _Pooling(nn.Module):
    """A Deep Sets layer (Zaheer et al. 2017), which gives each item a summary of the whole set."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.whole = Dense(2 * width + 1, width, gain=0.5)

    def forward(self, items: Tensor, present: Tensor, edges: object) -> Tensor:
        update: Tensor = self.whole(pooled(items, present)).unsqueeze(1)
        return update


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.project = Dense(width, 3 * width, gain=1.0)

    def forward(self, items: Tensor, present: Tensor, edges: object) -> Tensor:
        queries, keys, values = self.project(items).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        scores = queries @ keys.transpose(2, 3) * keys.shape[-1] ** -0.5
        absent = (1 - present).transpose(1, 2).unsqueeze(1)
        update: Tensor = ((scores + NOWHERE * absent).softmax(3) @ values).transpose(1, 2).flatten(2)
        return update


class _Messages(nn.Module):
    """Message passing: an edge's message comes from its features and both nodes', and each gets half."""

    def __init__(self, part: Part, width: int) -> None:
        super().__init__()
        self._half = max(1, width // 2)
        self.fields = _Fields(part, 2 * self._half)
        self.ends = Dense(width, 4 * self._half, gain=1.0)
        self.received = Dense(4 * self._half + 2, width, gain=1.0)

    def forward(self, nodes: Tensor, present: Tensor, edges: Tensor) -> Tensor:
        """The batch is treated as one large graph, so that whole rows are gathered and summed."""
        (graphs, count, width), half = nodes.shape, self._half
        mask, firsts = edges[..., :1], torch.arange(graphs, device=nodes.device).view(-1, 1) * count
        # Each node has two rows: one as a source and one as a target, and later one for each half.
        sources, targets = (2 * (edges[..., column].long() + firsts).flatten() for column in (1, 2))
        ends = self.ends(nodes).view(-1, 2 * half)
        both = ends.index_select(0, sources) + ends.index_select(0, targets + 1)
        messages = rough((both.view(graphs, -1, 2 * half) + self.fields(edges)) * mask).relu().view(-1, half)
        places = torch.stack([targets, sources + 1], 1).flatten()
        zeros = messages.new_zeros(ends.shape[0], half)
        degree = zeros[:, :1].index_add(0, places, mask.expand(-1, -1, 2).reshape(-1, 1).to(zeros.dtype))
        mean = zeros.index_add(0, places, messages) / degree.clamp(min=1)
        weights = self.received.weight.view(width, 2, -1)
        update: Tensor = self.received.bias
        for own, columns in zip(
            (mean, _scatter_max(zeros, places, messages), (degree + 1).log()),
            weights.split([half, half, 1], 2),
            strict=True,
        ):
            update = torch.addmm(update, own.view(graphs * count, -1), columns.flatten(1).T)
        return update.view(graphs, count, width)


def _scatter_max(zeros: Tensor, places: Tensor, rows: Tensor) -> Tensor:
    """A scatter-max of the non-negative `rows` into the rows `places` of the zero tensor `zeros`."""
    largest = zeros.scatter_reduce(0, places.unsqueeze(1).expand_as(rows), rows.detach(), "amax")
    if not rows.requires_grad:
        return largest
    is_largest = (rows.detach() - largest.index_select(0, places)).sign() + 1  # quicker than torch's gradient
    return zeros.index_add(0, places, rows * is_largest) / zeros.index_add(0, places, is_largest).clamp(min=1)


class ItemEncoder(nn.Module):
    """Encodes each item of a set, or each node of a graph, together with a `context` vector."""

    def __init__(self, settings: PolicyConfig, parts: Sequence[Part], place: int, context: int) -> None:
        """`place` is the items' index in `parts`. A graph's edges are the part after its nodes."""
        super().__init__()
        self.width = width = settings.item_width
        self._place = place
        self._is_graph = parts[place].nesting[-1:] == ("graph",)
        self.fields = _Fields(parts[place], width)
        self.context = Dense(context, width, gain=0.5) if context else None
        self.own = nn.ModuleList(Dense(width, width, gain=1.0) for _ in range(settings.item_layers))
        self.others = nn.ModuleList()
        for _ in range(settings.item_layers):
            if self._is_graph:
                self.others.append(_Messages(parts[place + 1], width))
            else:
                heads = settings.attention_heads
                self.others.append(_Attention(width, heads) if heads else _Pooling(width))

    def forward(self, inputs: Sequence[Tensor], context: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the items' features [B, N, width], and a mask [B, N, 1] that is 0 for padding."""
        rows, edges = inputs[self._place], inputs[self._place + self._is_graph]
        rows = trimmed(rows, rows[..., 0], self.training)
        edges = trimmed(edges, edges[..., 0], self.training) if self._is_graph else rows
        present = rows[..., :1]
        items = self.fields(rows)
        if self.context is not None:
            items = items + self.context(context).unsqueeze(1)
        items = rough(items).relu()
        for own, others in zip(self.own, self.others, strict=True):
            items = rough(own(items) + others(items, present, edges)).relu()
        return items, present


class Pointer(nn.Module):
    """`policy.points_at`: a pointer network, which scores each item given the observation's features."""

    def __init__(self, settings: PolicyConfig, parts: Sequence[Part], features: int, options: int) -> None:
        super().__init__()
        place = next(place for place, part in enumerate(parts) if part.is_pointed_at(settings.points_at))
        self._options = options
        self.items = ItemEncoder(settings, parts, place, features)

    def forward(self, inputs: Sequence[Tensor], features: Tensor, score: nn.Module) -> Tensor:
        """Return logits [B, actions], with `score` as the last layer. An empty set allows action 0."""
        items, present = self.items(inputs, features)
        mask = present[:, : self._options, 0]
        scores = score(items[:, : self._options]).squeeze(2) * mask
        absent = (1 - mask) * (torch.arange(mask.shape[1], device=mask.device) > 0)
        return functional.pad(scores + NOWHERE * absent, (0, self._options - mask.shape[1]), value=NOWHERE)


class TextEncoder(nn.Module):
    """Embeds each byte, the trigram that it ends and its position, and pools the sums over the text."""

    places: Tensor

    def __init__(self, part: Part, width: int) -> None:
        super().__init__()
        self.width = width
        angles = torch.arange(part.size)[:, None] * 4.0 ** -torch.arange(4)
        self.register_buffer("places", torch.cat([angles.sin(), angles.cos()], 1), persistent=False)
        self.bytes = Embeddings([256], _TEXT_WIDTH, shared=True, deviation=0.5)
        self.trigrams = Embeddings([_TRIGRAMS], _TEXT_WIDTH, shared=True, deviation=0.5)
        self.place = Dense(8, _TEXT_WIDTH, gain=0.5)
        self.whole = Dense(2 * _TEXT_WIDTH + 1, width, gain=2.0)

    def forward(self, text: Tensor) -> Tensor:
        text = trimmed(text, text, self.training)
        before = functional.pad(text, (2, 0))
        trigrams = (before[:, :-2] * 66_049 + before[:, 1:-1] * 257 + text) % _TRIGRAMS
        tokens = self.bytes(text.unsqueeze(2)) + self.trigrams(trigrams.unsqueeze(2))
        tokens = rough(tokens.squeeze(2) + self.place(self.places[: text.shape[1]])).relu()
        features: Tensor = self.whole(pooled(tokens, (text > 0).float().unsqueeze(2)))
        return features
