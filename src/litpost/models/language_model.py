"""From a pack to the log-probabilities of its trained tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from torch import Tensor
from transformers import PreTrainedModel

from litpost.data import Pack
from litpost.models.backbone import Backbone
from litpost.models.head import TokenScores, VocabularyHead
from litpost.models.merging import merged_layers


class LanguageModel(Backbone):
    """A backbone and its vocabulary head."""

    @cached_property
    def head(self) -> VocabularyHead | None:
        """None if the model must compute its logits itself."""
        return None if self.route.own_head else VocabularyHead.of(self._copy.model, self.is_compiled)

    def log_probs(self, pack: Pack, temperature: float = 1.0) -> Tensor:
        return self.scores(pack, temperature).log_probs

    def scores(self, pack: Pack, temperature: float = 1.0) -> TokenScores:
        return self.score_states(self.states(pack), pack.targets, temperature)

    def score_states(
        self, states: Tensor, targets: Tensor, temperature: float, with_entropy: bool = False
    ) -> TokenScores:
        with self.running():
            if self.head is not None:
                return self._copy.call(partial(self.head.scores, states, targets, temperature, with_entropy))
            log_probs = (states.float() / temperature).log_softmax(-1)
            chosen = log_probs.gather(1, targets[:, None])[:, 0]
            # Clamped, since a model may rule a token out with a logit of minus infinity.
            entropy = -(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(-1) if with_entropy else None
            return TokenScores(chosen, chosen == log_probs.amax(-1), entropy)

    @contextmanager
    def decoding(self) -> Iterator[PreTrainedModel]:
        """The working copy with any adapter merged, so that a decoding step costs nothing more for it."""
        with self.running() as model, merged_layers(model, self.source, self.dtype):
            yield model
