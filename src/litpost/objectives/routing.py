"""Keeping a mixture's experts evenly used."""

from collections.abc import Sequence

import torch
from torch import Tensor


def balancing_loss(router_logits: Sequence[Tensor], experts_per_token: int) -> Tensor:
    """Experts times the sum of each one's share of the choices times its mean probability (arXiv:2101.03961).

    Each layer's logits are [tokens, experts]. The layers are pooled, as in Transformers.
    """
    probabilities = torch.cat(list(router_logits)).float().softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(experts_per_token).indices, 1.0)
    return probabilities.shape[1] * (chosen.mean(0) * probabilities.mean(0)).sum()
