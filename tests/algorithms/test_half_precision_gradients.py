"""Under mixed precision, gradients are added to the fp32 weights without autograd's help."""

import lightning as L
import pytest
import torch

from litpost.models import working_copy
from tests.processes import on_ranks
from tests.support import PLAIN_SGD, assert_close_in_norm, fit, sft, uneven_chats
from tests.tiny import tiny_model


class Hooked(L.Callback):
    """Weights with a hook take autograd's way."""

    def on_train_start(self, trainer, module):
        self.calls = []
        for weight in module.parameters():
            weight.register_hook(lambda _: self.calls.append(1))


def gradients(callbacks=(), **settings):
    module = sft(actor=tiny_model(tie_word_embeddings=True), micro_batch_tokens=1, **PLAIN_SGD)
    return fit(module, uneven_chats(), 1, callbacks, precision="bf16-mixed", **settings).gradients[0]


def on_two():
    views = L.pytorch.strategies.DDPStrategy(gradient_as_bucket_view=True)
    return [gradients(devices=2, strategy=each) for each in ("ddp", views)]


@pytest.mark.parametrize("piece", [100, 1 << 18])
def test_they_equal_autograds(piece, monkeypatch):
    monkeypatch.setattr(working_copy, "_PIECE_ON_CPU", piece)
    assert_close_in_norm(gradients(), gradients([hooked := Hooked()]), 1e-6)
    assert len(hooked.calls) == len(uneven_chats()) * len(
        list(tiny_model(tie_word_embeddings=True).parameters())
    )


def test_ddp_reduces_them():
    expected, (first, second) = gradients(), on_ranks(2, on_two)
    for own, other in zip(first, second, strict=True):
        assert torch.equal(own, other)
        assert_close_in_norm(own, expected, 1e-5)
