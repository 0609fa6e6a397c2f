"""Who takes the assistant's turns: a model, or one of the environment's scripted policies."""

import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from litpost.data import ChatFormat, TokenSequence
from litpost.data.chat import Message
from litpost.data.sequences import Ids, as_ids, shared_length
from litpost.data.tool_calls import CallFormat
from litpost.data.turns import Turns
from litpost.errors import RowError
from litpost.rollout.episode import Episode, call_together
from litpost.sampling import Completion, Request, Sampler, SamplingRules
from litpost.sampling.stops import completion_text
from litpost.seeding import Seed


class Agent(Protocol):
    def session(self, episodes: int) -> AbstractContextManager[Any]: ...

    def act(self, episodes: Sequence[Episode], seed: Seed, turn: int, is_last: bool) -> None:
        """Adds an assistant message to each episode, or ends it."""


@dataclass
class ScriptedAgent:
    baseline: str
    timeout: float

    def session(self, episodes: int) -> AbstractContextManager[Any]:
        return nullcontext()

    def act(self, episodes: Sequence[Episode], seed: Seed, turn: int, is_last: bool) -> None:
        def speak(episode: Episode) -> Any:
            assert episode.environment is not None
            message = {"role": "assistant", "content": episode.environment.act(self.baseline)}
            return lambda: episode.add([message])

        call_together(episodes, speak, self.timeout)


@dataclass
class ModelAgent:
    """Samples a turn of all episodes together, so that no batch depends on when an environment answers.

    Attributes:
        most_tokens: The longest that an episode's context may grow.
        rerender_history: Follow a template that rewrites earlier turns, and not only add to them.
    """

    sampler: Sampler
    chat: ChatFormat
    rules: SamplingRules
    most_tokens: int | None = None
    rerender_history: bool = False
    _memories: dict[Episode, Any] = field(default_factory=dict)
    _formats: dict[str, CallFormat] = field(default_factory=dict)

    @cached_property
    def _turns(self) -> Turns:
        return Turns(self.chat, self.rules.stop_ids)

    def session(self, episodes: int) -> AbstractContextManager[Any]:
        return self.sampler.session(episodes)

    def act(self, episodes: Sequence[Episode], seed: Seed, turn: int, is_last: bool) -> None:
        requests: dict[Episode, Request] = {}
        for episode in episodes:
            try:
                context = self._context(episode)
            except RowError as error:
                episode.fail(f"Its conversation cannot be used: {error}")
                continue
            room, record = (self.most_tokens or math.inf) - len(context), episode.trajectory
            if room > 0:
                own_seed = (*seed, episode.row_key, record.sample, *([turn] if turn else []))
                limit = int(min(room, self.rules.max_new_tokens))
                requests[episode] = Request(
                    context, own_seed, limit, self._memories.get(episode, episode.prompt.memory), not is_last
                )
            elif turn:
                episode.is_live = record.finished = False
            else:
                episode.fail(
                    f"Its opening has {len(context)} tokens, and an episode may have {self.most_tokens}"
                )
        self._memories = {}
        completions = self.sampler.sample(list(requests.values()), self.rules)
        for (episode, request), completion in zip(requests.items(), completions, strict=True):
            self._memories[episode] = completion.memory
            self._note(episode, request.prompt, completion)

    def _context(self, episode: Episode) -> Ids:
        """Sampled ids stay as they are, and only what the template writes after them is tokenised."""
        if episode.environment is None:
            return episode.prompt.ids
        opening = {id(each) for each in episode.opening}
        messages = [each if id(each) in opening else self._turns.defused(each) for each in episode.context]
        if episode.news is None:
            return self.chat.prompt(messages, episode.tools)
        so_far = episode.trajectory.sequences[-1].ids
        added = self._turns.between(messages, episode.news, episode.tools, int(so_far[-1]))
        extended = np.concatenate([so_far, added])
        if self.rerender_history:
            rendered, decode = self.chat.prompt(messages, episode.tools), self.chat.tokenizer.decode
            if decode(rendered.tolist()) != decode(extended.tolist()):
                return rendered
        return extended

    def _note(self, episode: Episode, context: Ids, completion: Completion) -> None:
        record, sequence = episode.trajectory, TokenSequence.of_completion(context, completion.ids)
        if record.sequences and shared_length(last := record.sequences[-1].ids, context) == len(last):
            sequence.trained[: len(last)] = record.sequences.pop().trained
        record.sequences.append(sequence)
        record.sampler_log_probs = np.append(
            record.sampler_log_probs, np.array(completion.log_probs, np.float32)
        )
        record.turn_lengths.append(len(completion.ids))
        record.finished &= completion.finished
        episode.add([self._message(episode, context, completion.ids)])

    def _message(self, episode: Episode, context: Ids, ids: list[int]) -> Message:
        text = completion_text(ids, self.rules, self.chat.tokenizer)
        if not episode.tools:
            return {"role": "assistant", "content": text}
        if (key := json.dumps(episode.tools)) not in self._formats:
            self._formats[key] = CallFormat(self.chat, episode.tools)
        earlier = sum(len(each.get("tool_calls", ())) for each in episode.trajectory.messages)
        return self._formats[key].message(as_ids(context), ids, text, earlier)
