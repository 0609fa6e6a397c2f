"""From logits to the next token."""

import torch
from torch import Tensor

from litpost.sampling.interface import SamplingRules

# A draw picks a block of the vocabulary and then a token in it. Two short running sums are faster than
# one long one, and their rounding is far less likely to tip a draw to the next token.
_BLOCK = 256
UNIFORMS_PER_TOKEN = 2
_NUCLEUS_GUESS = 512


def choose(logits: Tensor, uniforms: Tensor, rules: SamplingRules) -> tuple[Tensor, Tensor]:
    """Each row's token, and its log-probability before any cut-off. `logits` is overwritten."""
    logits -= logits.amax(-1, keepdim=True)
    if rules.temperature not in (0, 1):
        logits /= rules.temperature
    weights = logits.exp()
    log_total = weights.sum(-1).log()
    tokens = logits.argmax(-1) if rules.temperature == 0 else _draw(_cut_off(weights, rules), uniforms)
    return tokens, logits.gather(1, tokens[:, None])[:, 0] - log_total


def _cut_off(weights: Tensor, rules: SamplingRules) -> Tensor:
    """Top-k, then top-p of what is left. Tokens that tie with the last one kept are kept too."""
    vocabulary = weights.shape[1]
    if rules.top_k and rules.top_k < vocabulary:
        weights *= weights >= weights.topk(rules.top_k).values[:, -1:]
    if rules.top_p < 1:
        needed = rules.top_p * weights.sum(-1, keepdim=True)
        largest = weights.topk(min(_NUCLEUS_GUESS, vocabulary)).values
        if (largest.sum(-1, keepdim=True) < needed).any():
            largest = weights.sort(descending=True).values
        last = (largest.cumsum(-1) < needed).sum(-1, keepdim=True).clamp(max=largest.shape[1] - 1)
        weights *= weights >= largest.gather(1, last)
    return weights


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    if padding := -weights.shape[1] % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    block = _invert(blocks.sum(-1), uniforms[:, :1])
    return block * _BLOCK + _invert(
        blocks[torch.arange(len(block), device=block.device), block], uniforms[:, 1:]
    )


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    """The inverse of the cumulative distribution. It never lands on a weight of zero."""
    cumulative = weights.cumsum(-1)
    reached = (cumulative >= uniform * cumulative[:, -1:]) & (weights > 0)
    return torch.where(reached.any(-1), reached.byte().argmax(-1), weights.argmax(-1))
