"""The vocabulary head, on trained positions only and a slice of the vocabulary at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# Logits in one slice: on a CPU few enough to stay in cache, elsewhere enough to fill the device.
_SLICE_ON_CPU, _SLICE_ELSEWHERE = 1 << 20, 1 << 26
# Up to this many bytes of logits are kept for the backward pass, which recomputes the rest.
_KEPT_BYTES = 128 << 20


class TokenScores(NamedTuple):
    """For each trained token: its log-probability, whether no token was more likely, and the entropy."""

    log_probs: Tensor
    is_top: Tensor
    entropy: Tensor | None = None


@dataclass(frozen=True)
class VocabularyHead:
    """logits = softcap * tanh(scale * linear(hidden) / softcap)."""

    linear: nn.Linear
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        """The head that the config describes. `routes` checks it against the model's own."""
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (
            getattr(config, "logits_scaling", None) or 1.0
        )
        return cls(model.get_output_embeddings(), scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.finish_(self.linear(hidden.to(self.linear.weight.dtype)).float())

    def scores(self, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> TokenScores:
        weight, keep = self.linear.weight, torch.is_grad_enabled()
        return TokenScores(
            *_SlicedScores.apply(
                hidden.to(weight.dtype),
                weight,
                self.linear.bias,
                targets,
                self,
                temperature,
                keep,
                with_entropy,
            )
        )

    def finish_(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        """Turns the linear layer's output into logits, in place."""
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / temperature)
        return logits if self.scale == temperature else logits.mul_(self.scale / temperature)


def _slices(vocabulary: int, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each slice of the vocabulary, and fp32 room for its logits that all slices share."""
    most_logits = _SLICE_ON_CPU if hidden.is_cpu else _SLICE_ELSEWHERE
    width = min(max(most_logits // max(len(hidden), 1) // 256, 1) * 256, vocabulary)
    room = hidden.new_empty(len(hidden) * width, dtype=torch.float32)
    for start in range(0, vocabulary, width):
        size = min(width, vocabulary - start)
        yield slice(start, start + size), room[: len(hidden) * size].view(len(hidden), size)


def _products(hidden: Tensor, weight: Tensor, bias: Tensor | None, words: slice) -> Tensor:
    return nn.functional.linear(hidden, weight[words], None if bias is None else bias[words])


def _locate(targets: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in this slice, and whether it is in the slice at all."""
    inside = targets.clamp(words.start, words.stop - 1)
    return (inside - words.start)[:, None], (inside == targets)[:, None]


class _SlicedScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: VocabularyHead,
        temperature: float,
        keep: bool,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        chosen = torch.zeros(len(hidden), 1, device=hidden.device)
        peaks, sums, moments, kept = [], [], [], []
        for words, logits in _slices(len(weight), hidden):
            products = _products(hidden, weight, bias, words)
            fits = len(hidden) * words.stop * products.itemsize <= _KEPT_BYTES
            kept.append(products if keep and fits else None)
            head.finish_(logits.copy_(products), temperature)
            columns, inside = _locate(targets, words)
            chosen = logits.gather(1, columns).where(inside, chosen)
            peaks.append(logits.amax(1, keepdim=True))
            logits -= peaks[-1]
            if with_entropy:
                moments.append(logits.exp().mul_(logits).sum(1, keepdim=True))
            sums.append(logits.exp_().sum(1, keepdim=True))
        slice_peaks, slice_sums = torch.cat(peaks, 1), torch.cat(sums, 1)
        peak = slice_peaks.amax(1, keepdim=True)
        gaps = slice_peaks - peak
        total = (slice_sums * gaps.exp()).sum(1, keepdim=True)
        mean = None  # Of the logits less their peak, under the softmax.
        if with_entropy:
            mean = ((torch.cat(moments, 1) + slice_sums * gaps) * gaps.exp()).sum(1, keepdim=True) / total
        is_top = (chosen == peak)[:, 0]
        ctx.save_for_backward(hidden, weight, bias, targets, peak, total, mean, *kept)
        ctx.head, ctx.temperature = head, temperature
        ctx.mark_non_differentiable(is_top)
        entropy = None if mean is None else (total.log() - mean)[:, 0]
        return (chosen - peak - total.log())[:, 0], is_top, entropy

    @staticmethod
    def backward(
        ctx: Any, gradient: Tensor, _: Tensor, entropy_gradient: Tensor
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, peak, total, mean, *kept = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        factor = (-head.scale / temperature) / total
        hidden_gradient = torch.zeros_like(hidden, dtype=torch.float32)
        weight_gradient = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_gradient = torch.empty_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
        for (words, logits), products in zip(_slices(len(weight), hidden), kept, strict=True):
            logits.copy_(_products(hidden, weight, bias, words) if products is None else products)
            head.finish_(logits, temperature)
            slope = (
                factor * (1 - (logits * (temperature / head.softcap)).square()) if head.softcap else factor
            )
            columns, inside = _locate(targets, words)
            logits -= peak
            # A log-probability's gradient is the one-hot target less p; the entropy's is -p (logit - mean).
            spread = None if mean is None else (logits - mean).mul_(entropy_gradient[:, None] * slope)
            errors = logits.exp_()
            if spread is not None:
                spread *= errors
            errors.scatter_add_(1, columns, -total * inside).mul_(slope * gradient[:, None])
            errors = (errors if spread is None else errors.add_(spread)).to(hidden.dtype)
            hidden_gradient += errors @ weight[words]
            if weight_gradient is not None:
                torch.mm(errors.T, hidden, out=weight_gradient[words])
            if bias_gradient is not None:
                bias_gradient[words] = errors.sum(0)
        return hidden_gradient, weight_gradient, bias_gradient, None, None, None, None, None
