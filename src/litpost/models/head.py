"""The vocabulary head, on trained positions only and a slice of the vocabulary at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from litpost.models.compiling import compiled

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
    is_compiled: bool = False

    @classmethod
    def of(cls, model: PreTrainedModel, is_compiled: bool = False) -> Self:
        """The head that the config describes. `routes` checks it against the model's own."""
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (
            getattr(config, "logits_scaling", None) or 1.0
        )
        return cls(
            model.get_output_embeddings(),
            scale,
            getattr(config, "final_logit_softcapping", None),
            is_compiled,
        )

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


def _slices(vocabulary: int, hidden: Tensor) -> list[slice]:
    most_logits = _SLICE_ON_CPU if hidden.is_cpu else _SLICE_ELSEWHERE
    width = max(most_logits // max(len(hidden), 1) // 256, 1) * 256
    return [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]


def _products(hidden: Tensor, weight: Tensor, bias: Tensor | None, words: slice) -> Tensor:
    return nn.functional.linear(hidden, weight[words], None if bias is None else bias[words])


def _locate(columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The column of a slice that is nearest to each target's, and whether it is that one."""
    nearest = columns.clamp(0, width - 1)
    return nearest, nearest == columns


def _summary(
    products: Tensor, columns: Tensor, head: VocabularyHead, temperature: float, with_entropy: bool
) -> tuple[Tensor, ...]:
    """Of a slice: the target's logit or 0, the peak and, below that, the sums of exp(x) and x exp(x)."""
    logits = head.finish_(products.to(torch.float32, copy=True), temperature)
    nearest, is_inside = _locate(columns, logits.shape[1])
    chosen, peak = logits.gather(1, nearest).where(is_inside, 0), logits.amax(1, keepdim=True)
    logits -= peak
    weights = logits.exp() if with_entropy else logits.exp_()
    moment = logits.mul_(weights).sum(1, keepdim=True) if with_entropy else torch.zeros_like(peak)
    return chosen, peak, weights.sum(1, keepdim=True), moment


class _Softmax(NamedTuple):
    """For each token: the largest logit and, below that, the sum of exp(x) and the mean of x."""

    peak: Tensor
    total: Tensor
    mean: Tensor | None


def _errors(
    products: Tensor,
    columns: Tensor,
    head: VocabularyHead,
    temperature: float,
    softmax: _Softmax,
    gradient: Tensor,
    entropy_gradient: Tensor,
) -> Tensor:
    """The gradient of a slice's products."""
    logits = head.finish_(products.to(torch.float32, copy=True), temperature)
    slope = (-head.scale / temperature) / softmax.total
    if head.softcap:
        slope = slope * (1 - (logits * (temperature / head.softcap)).square())
    logits -= softmax.peak
    # A log-probability's gradient is the one-hot target less p; the entropy's is -p (logit - mean).
    spread = None if softmax.mean is None else (logits - softmax.mean).mul_(entropy_gradient[:, None] * slope)
    errors = logits.exp_()
    if spread is not None:
        spread *= errors
    if torch.compiler.is_compiling():  # A scatter would be a pass of its own.
        errors -= softmax.total * (torch.arange(logits.shape[1], device=logits.device) == columns)
    else:
        nearest, is_inside = _locate(columns, logits.shape[1])
        errors.scatter_add_(1, nearest, -softmax.total * is_inside)
    errors.mul_(slope * gradient[:, None])
    return (errors if spread is None else errors.add_(spread)).to(products.dtype)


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
        summarise = compiled(_summary) if head.is_compiled else _summary
        summaries, kept = [], []
        for words in _slices(len(weight), hidden):
            products = _products(hidden, weight, bias, words)
            fits = len(hidden) * words.stop * products.itemsize <= _KEPT_BYTES
            kept.append(products if keep and fits else None)
            columns = targets[:, None] - words.start
            summaries.append(summarise(products, columns, head, temperature, with_entropy))
        found, slice_peaks, slice_sums, moments = (
            torch.cat(each, 1) for each in zip(*summaries, strict=True)
        )
        chosen = found.sum(1, keepdim=True)
        peak = slice_peaks.amax(1, keepdim=True)
        gaps = slice_peaks - peak
        total = (slice_sums * gaps.exp()).sum(1, keepdim=True)
        mean = None  # Of the logits less their peak, under the softmax.
        if with_entropy:
            mean = ((moments + slice_sums * gaps) * gaps.exp()).sum(1, keepdim=True) / total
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
        find_errors, softmax = compiled(_errors) if head.is_compiled else _errors, _Softmax(peak, total, mean)
        hidden_gradient = torch.zeros_like(hidden, dtype=torch.float32)
        weight_gradient = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_gradient = torch.empty_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
        for words, stored in zip(_slices(len(weight), hidden), kept, strict=True):
            products = _products(hidden, weight, bias, words) if stored is None else stored
            columns = targets[:, None] - words.start
            errors = find_errors(products, columns, head, temperature, softmax, gradient, entropy_gradient)
            hidden_gradient += errors @ weight[words]
            if weight_gradient is not None:
                torch.mm(errors.T, hidden, out=weight_gradient[words])
            if bias_gradient is not None:
                bias_gradient[words] = errors.sum(0)
        return hidden_gradient, weight_gradient, bias_gradient, None, None, None, None, None
