"""Gated attention multiple-instance learning (Ilse et al. 2018), on frozen features.

The other methods give every tile its slide's label. This one is trained on whole bags, and learns a weight
for each tile.
"""

import math

import numpy as np
import torch
from torch import nn

from histoslam.mil.classifier import AttentionLayers
from histoslam.mil.heads import standardize_in_place

HIDDEN_WIDTH = 64
BAGS_PER_STEP = 32
EPOCH_COUNT = 10
MIN_STEP_COUNT = 60
TILES_PER_BAG_RANGE = (4, 64)


class GatedAttention(nn.Module):
    """A tile embedding, followed by a gated attention logit and a linear head."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(feature_count, HIDDEN_WIDTH), nn.ReLU(), nn.Dropout(0.25))
        self.content = nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.gate = nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.attend = nn.Linear(HIDDEN_WIDTH, 1)
        self.classify = nn.Linear(HIDDEN_WIDTH, class_count)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Return each tile's class logits, followed by its attention logit.

        The head is linear, so applying it before the attention-weighted mean equals applying it after.
        """
        hidden = self.embed(features)
        attention = self.attend(self.content(hidden).tanh() * self.gate(hidden).sigmoid())
        return torch.cat([self.classify(hidden), attention], dim=-1)


def fit_attention(
    features: np.ndarray, bag_indices: np.ndarray, labels: np.ndarray, seed: int
) -> tuple[AttentionLayers, np.ndarray, np.ndarray]:
    """Return the trained attention layers for raw features, and the head's weight and bias.

    `features` (overwritten), `bag_indices` and `labels` (class indices) have a row for each tile.
    """
    rng = np.random.default_rng(seed)
    torch.manual_seed(int(rng.integers(2**63)))
    mean, scale = standardize_in_place(features)
    tiles_by_bag = np.argsort(bag_indices, kind="stable")
    _, bag_starts, bag_sizes = np.unique(bag_indices[tiles_by_bag], return_index=True, return_counts=True)
    bag_labels = labels[tiles_by_bag[bag_starts]]
    bag_weights = 1 / np.bincount(bag_labels)[bag_labels]
    # Every bag is sampled at the same size, so that the network cannot learn from a bag's size.
    tile_count = int(np.clip(np.median(bag_sizes), *TILES_PER_BAG_RANGE))

    network = GatedAttention(features.shape[1], labels.max() + 1)
    optimizer = torch.optim.AdamW(network.parameters(), 5e-4, weight_decay=0.01, fused=True)
    step_count = max(MIN_STEP_COUNT, math.ceil(EPOCH_COUNT * len(bag_labels) / BAGS_PER_STEP))
    for _ in range(step_count):
        batch_bags = rng.choice(len(bag_labels), BAGS_PER_STEP, p=bag_weights / bag_weights.sum())
        offsets = rng.integers(bag_sizes[batch_bags, None], size=(BAGS_PER_STEP, tile_count))
        batch_tiles = tiles_by_bag[bag_starts[batch_bags, None] + offsets]
        outputs = network(torch.from_numpy(features[batch_tiles]))
        attention = outputs[..., -1:].softmax(dim=1)
        logits = (attention * outputs[..., :-1]).sum(dim=1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, torch.from_numpy(bag_labels[batch_bags])).backward()
        optimizer.step()

    # The linear layers, in the order in which `GatedAttention` defines them.
    embed, content, gate, attend, head = (
        _to_matrix(layer) for layer in network.modules() if isinstance(layer, nn.Linear)
    )
    # Fold the standardization into the first layer.
    embed[:-1] /= scale[:, None]
    embed[-1] -= mean @ embed[:-1]
    return AttentionLayers(embed, content, gate, attend), head[:-1].T, head[-1]


def _to_matrix(layer: nn.Linear) -> np.ndarray:
    """Return the weight of `layer` as inputs × outputs, with the bias as one more row."""
    return np.vstack([layer.weight.detach().T, layer.bias.detach()]).astype(float)
