"""The sampler for reactive models, and a chat with one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from litpost.data.interactions import InteractionFormat
from litpost.data.sequences import Ids, as_ids
from litpost.errors import require
from litpost.hardware import default_cache_bytes, to_device
from litpost.models.loading import ModelSource, TokenizerSource, load_tokenizer
from litpost.models.reactive import ReactiveModel, ReactiveRunner
from litpost.models.reactive.layers import Context
from litpost.models.roles import load_plain
from litpost.sampling.drafts import Draft, extend
from litpost.sampling.interface import Completion, Request, SamplingRules
from litpost.sampling.stops import completion_text
from litpost.seeding import Purpose


@dataclass
class ReactiveSampler:
    """A request's `memory` is where it starts from, and its prompt is one query.

    Without one, it starts a conversation, and the prompt's earlier interactions are written first.
    """

    runner: ReactiveRunner
    form: InteractionFormat
    cache_bytes: int | None = None

    def session(self, rows: int) -> AbstractContextManager[None]:
        return nullcontext()

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], rules: SamplingRules) -> list[Completion]:
        drafts, config = [Draft(request) for request in requests], self.runner.model.config
        places = (
            max((len(each.prompt) for each in drafts), default=0) + rules.max_new_tokens + 2 * config.slots
        )
        row_bytes = 2 * config.num_hidden_layers * config.hidden_size * places * 4
        size = max((self.cache_bytes or default_cache_bytes(self.runner.model.device)) // row_bytes, 1)
        for start in range(0, len(drafts), size):
            with self.runner.running():
                self._write(drafts[start : start + size], rules)
        return [draft.completion for draft in drafts]

    def _write(self, drafts: list[Draft], rules: SamplingRules) -> None:
        model, decoder = self.runner.model, self.runner.model.decoder
        turns = [self._interactions(each.request) for each in drafts]
        starts = [
            model.new_memory()[0] if each.request.memory is None else each.request.memory for each in drafts
        ]
        recalled = decoder.blocks.recall(
            self.runner.replay([each[:-1] for each in turns], torch.stack(starts))[-1]
        )
        ids, allowed = self.runner.padded([each[-1] for each in turns])
        cache = _Cache(ids.shape[1] + rules.max_new_tokens, allowed.sum(1) - 1)
        states = decoder(ids, recalled, keep=cache.fill)[torch.arange(len(ids)), cache.positions]
        while True:
            extend(drafts, decoder.head(states).float(), rules, self.form.tokenizer)
            if not (live := [row for row, draft in enumerate(drafts) if not draft.is_done]):
                return
            if len(live) < len(drafts):
                drafts, recalled = [drafts[row] for row in live], [_rows(each, live) for each in recalled]  # type: ignore[arg-type]
                cache.keep_rows(live)
            ids = to_device([each.completion.ids[-1:] for each in drafts], ids.device)
            cache.advance()
            states = decoder(ids, recalled, cache.positions[:, None], cache.extend)[:, 0]

    def _interactions(self, request: Request) -> list[Ids]:
        if request.memory is not None:
            return [request.prompt]
        return np.split(request.prompt, np.flatnonzero(request.prompt[1:] == self.form.ids["start"]) + 1)


class _Cache:
    """Each layer's keys and values. `positions` is where each row's newest token is."""

    def __init__(self, capacity: int, positions: Tensor) -> None:
        self.capacity, self.positions = capacity, positions
        self.layers: list[Context] = []

    def fill(self, layer: int, own: Context) -> None:
        self._width = own.keys.shape[2]
        room = (0, 0, 0, self.capacity - self._width)
        self.layers.append(Context(*(torch.nn.functional.pad(each, room) for each in own[:2])))

    def advance(self) -> None:
        self.positions, self._width = self.positions + 1, self._width + 1
        self._allowed = torch.arange(self._width, device=self.positions.device) <= self.positions[:, None]

    def extend(self, layer: int, own: Context) -> Context:
        rows, stored = torch.arange(len(self.positions), device=self.positions.device), self.layers[layer]
        stored.keys[rows, :, self.positions] = own.keys[:, :, 0]
        stored.values[rows, :, self.positions] = own.values[:, :, 0]
        return Context(stored.keys[:, :, : self._width], stored.values[:, :, : self._width], self._allowed)

    def keep_rows(self, rows: list[int]) -> None:
        self.positions, self.layers = self.positions[rows], [_rows(each, rows) for each in self.layers]


def _rows(context: Context, rows: list[int]) -> Context:
    return Context(context.keys[rows], context.values[rows])


class ReactiveChat:
    """One conversation with a reactive model. Each turn costs the same, however many came before.

    Attributes:
        memory: All that is kept of the conversation. Assign an earlier one to go back to it.
    """

    def __init__(self, model: ModelSource, tokenizer: TokenizerSource | None = None) -> None:
        loaded = load_plain(model, "model", classifier=False)
        require(
            isinstance(loaded, ReactiveModel), f"The model is a {type(loaded).__name__}, not a reactive one."
        )
        self._runner = ReactiveRunner(loaded)  # type: ignore[arg-type]
        self._form = InteractionFormat(load_tokenizer(tokenizer, model))
        self.reset()

    def reset(self) -> None:
        self.memory, self._turns = self._runner.model.new_memory().detach().clone(), 0

    @torch.no_grad()
    def say(self, query: str, max_new_tokens: int = 256, temperature: float = 0.0, seed: int = 0) -> str:
        """The answer, which is remembered with its query. It is cut off where the model's context ends."""
        ids, limit = self._form.query(query), self._runner.model.config.max_position_embeddings
        require(len(ids) < limit, f"The query has {len(ids)} tokens, and an interaction may have {limit}.")
        rules = SamplingRules(
            min(max_new_tokens, limit - len(ids)), temperature, stop_ids=(self._form.ids["end"],)
        )
        request = Request(ids, (seed, Purpose.GENERATION, self._turns), memory=self.memory[0])
        [answer] = ReactiveSampler(self._runner, self._form).sample([request], rules)
        self.memory = self._runner.write([self._form.closed(np.append(ids, as_ids(answer.ids)))], self.memory)
        self._turns += 1
        return completion_text(answer.ids, rules, self._form.tokenizer)
