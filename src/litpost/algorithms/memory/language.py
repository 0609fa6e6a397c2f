"""Teaching a reactive model its language, from texts or from single interactions."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from litpost.algorithms.memory.module import ReactiveModule
from litpost.data import Batch, ChatFormat, Demonstration, Pack, Row, TokenSequence
from litpost.data.interactions import Conversation, is_plain_text, texts_in
from litpost.data.sequences import Ids
from litpost.errors import require, require_between
from litpost.models.loading import ModelSource
from litpost.objectives import Term, Unit
from litpost.seeding import Purpose, derive_seed, generator


class Autoregressive(ReactiveModule):
    """Trains the decoder on every next token, with the memory of a new conversation.

    Args:
        actor: A reactive model: a folder, a Hub name, or a loaded one.
        lr: The peak learning rate.
    """

    def __init__(self, actor: ModelSource, lr: float = 5e-4, **kwargs: Any) -> None:
        super().__init__(actor, lr=lr, **kwargs)

    def encode(self, row: Row, chat: ChatFormat) -> Demonstration:
        if is_plain_text(row):
            return Demonstration([self.form.text(*texts_in(row))])
        sequences = Conversation.from_row(row, self.form).sequences
        return Demonstration([TokenSequence.of_completion(each.ids[:1], each.ids[1:]) for each in sequences])

    def items(self, batch: Batch[Demonstration]) -> list[Any]:
        return [Demonstration([sequence]) for row in batch.examples for sequence in row.sequences]

    def trained_parts(self) -> list[nn.Module]:
        return [self.actor.decoder]

    def loss(self, pack: Pack) -> list[Term]:
        scores = self.reactive.answers(pack, self.actor.new_memory(len(pack.items)).detach())
        self.record_scores(scores)
        return [Term(-scores.log_probs.sum(), Unit.TOKENS)]


@dataclass(frozen=True, eq=False)
class Cloze:
    """`seen` is what the encoder reads, and `hidden` marks the tokens that it must guess."""

    sequences: list[TokenSequence]
    seen: Ids
    hidden: TokenSequence


_HIDDEN_TOKENS = Unit(lambda item: item.hidden.target_count)


class MaskedLM(Autoregressive):
    """Trains the encoder and the embedding to guess masked tokens.

    Args:
        actor: A reactive model: a folder, a Hub name, or a loaded one.
        mask_probability: The share of a text's tokens that are masked. At least one is.
    """

    def __init__(self, actor: ModelSource, mask_probability: float = 0.15, **kwargs: Any) -> None:
        require(
            0 < mask_probability <= 1,
            f"mask_probability must be above 0 and at most 1; got {mask_probability}.",
        )
        super().__init__(actor, **kwargs)
        self.mask_probability = mask_probability

    def items(self, batch: Batch[Demonstration]) -> list[Any]:
        """Validation masks the same tokens each time, whichever batch a row is in."""
        step = batch.index + 1 if self.trainer.training else 0
        return [self._cloze(sequence, step) for row in batch.examples for sequence in row.sequences]

    def _cloze(self, sequence: TokenSequence, step: int) -> Cloze:
        rng = generator(derive_seed(Purpose.MASKS, step, zlib.crc32(sequence.ids.tobytes())))
        is_word = self.form.is_word(sequence.ids)
        draws = np.where(is_word, rng.random(len(is_word)), np.inf)
        hidden = TokenSequence(sequence.ids, is_word & (draws <= max(self.mask_probability, draws.min())))
        seen = np.where(hidden.trained, self.form.ids["mask"], sequence.ids)
        return Cloze([self.trained_sequence(sequence, hidden)], seen, hidden)

    def trained_sequence(self, whole: TokenSequence, hidden: TokenSequence) -> TokenSequence:
        return hidden

    def trained_parts(self) -> list[nn.Module]:
        return [self.actor.encoder, self.actor.decoder.embedding]

    def loss(self, pack: Pack[Cloze]) -> list[Term]:
        return [self.guessing(pack, self.reactive.encode([each.seen for each in pack.items])[0])]

    def guessing(self, pack: Pack[Cloze], encoded: Tensor, prefix: str = "") -> Term:
        scores = self.reactive.guesses(
            Pack([Demonstration([each.hidden]) for each in pack.items], pack.device), encoded
        )
        self.record_scores(scores, prefix)
        return Term(-scores.log_probs.sum(), _HIDDEN_TOKENS)


class JointLM(MaskedLM):
    """Trains both. The decoder learns to read a memory from the encoder's states, which stand in for one.

    Args:
        actor: A reactive model: a folder, a Hub name, or a loaded one.
        encoder_loss_scale: The weight of the encoder's loss beside the decoder's.
    """

    def __init__(self, actor: ModelSource, encoder_loss_scale: float = 1.0, **kwargs: Any) -> None:
        require_between(0, math.inf, encoder_loss_scale=encoder_loss_scale)
        super().__init__(actor, **kwargs)
        self.encoder_loss_scale = encoder_loss_scale

    def trained_sequence(self, whole: TokenSequence, hidden: TokenSequence) -> TokenSequence:
        return whole

    def trained_parts(self) -> list[nn.Module]:
        return [self.actor.decoder, self.actor.encoder]

    def loss(self, pack: Pack[Cloze]) -> list[Term]:
        encoded, allowed = self.reactive.encode([each.seen for each in pack.items])
        scores = self.reactive.answers(pack, encoded.detach(), allowed=allowed)
        self.record_scores(scores, "decoder_")
        terms = [Term(-scores.log_probs.sum(), Unit.TOKENS)]
        if _HIDDEN_TOKENS.total(pack.items):  # An empty text has nothing to mask.
            guessing = self.guessing(pack, encoded, "encoder_")
            terms.append(guessing._replace(total=self.encoder_loss_scale * guessing.total))
        return terms

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        losses = {
            name.replace("perplexity", "loss"): each for name, each in means.items() if "perplexity" in name
        }
        return super().summarise(means) | losses
