"""Playing conversations, in which the model is left only its memory of each turn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litpost.algorithms.memory.stage import Stage
from litpost.data import Prompt
from litpost.data.chat import Message
from litpost.data.interactions import Conversation, InteractionFormat, as_messages
from litpost.data.planning import Cutter
from litpost.data.sequences import Ids
from litpost.distributed import Ranks
from litpost.models.reactive import ReactiveRunner
from litpost.rollout import Trajectory


@dataclass(eq=False)
class MemoryEpisode:
    """One row, as it was played.

    Attributes:
        inherited: The memory that it began with, if not a new conversation's.
        written: What was written to the memory: the opening, and all follow-ups but the last.
        turns: Each follow-up's graded answer.
    """

    row: Conversation
    inherited: Tensor | None = None
    written: list[Ids] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    turns: list[Trajectory] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.written, self.messages = [self.row.sequences[0].ids], as_messages(self.row.texts[0])

    def grader_columns(self, turn: int, strategy: str) -> dict[str, Any]:
        """`turn` counts from 1. The saved interaction is the one that the answer should recall, or avoid."""
        mode, is_long_range = "standard", strategy == "long_range"
        if is_long_range:
            mode = {1: "negative", len(self.row.texts) - 1: "long_range"}.get(turn, mode)
        reference = self.row.sequences[turn]
        return {**self.row.columns, **self.row.texts[turn]} | {
            "mode": mode,
            "reference_ids": reference.ids[reference.trained].tolist(),
            "saved_ids": self.written[0 if mode == "long_range" else -1].tolist(),
            "history_ids": [each.tolist() for each in self.written[is_long_range:-1]],
        }

    def whole(self) -> Trajectory:
        """A turn that nothing scored earns 0, unless none was scored."""
        rewards = [each.reward for each in self.turns]
        scores = np.nan_to_num(rewards).tolist()
        error = next(filter(None, (each.error for each in self.turns)), None)
        return Trajectory(
            self.turns[0].row,
            0,
            sequences=[each.sequences[0] for each in self.turns],
            sampler_log_probs=np.concatenate([each.sampler_log_probs for each in self.turns]),
            turn_lengths=[each.sampled_tokens for each in self.turns],
            turn_scores=scores,
            finished=all(each.finished for each in self.turns),
            reward=math.nan if error or np.isnan(rewards).all() else sum(scores),
            error=error,
        )


def starting_memory(runner: ReactiveRunner, episodes: Sequence[MemoryEpisode]) -> Tensor:
    [new] = runner.model.new_memory()
    return torch.stack([new if each.inherited is None else each.inherited.to(new) for each in episodes])


@dataclass(frozen=True)
class MemoryPlayer:
    """Each rank keeps the memories of only those episodes that `Player` deals to it."""

    runner: ReactiveRunner
    form: InteractionFormat
    ranks: Ranks
    pack_tokens: int
    stage: Stage

    def play(
        self,
        episodes: list[MemoryEpisode],
        answer: Callable[[list[Prompt], int], list[Trajectory]],
        teacher_forcing: bool = False,
        is_wiped: bool = False,
    ) -> dict[int, Tensor]:
        """Fills the episodes in, alike on every rank. Returns this rank's last memories."""
        own = self.ranks.share(list(range(len(episodes))))
        memories = {index: starting_memory(self.runner, [episodes[index]])[0] for index in own}
        for turn in range(1, self.stage.interactions + 1):
            if not is_wiped:
                self._write(memories, {index: episodes[index].written[-1] for index in own})
            prompts = [
                Prompt(
                    each.row.query(turn),
                    [*each.messages, as_messages(each.row.texts[turn])[0]],
                    each.grader_columns(turn, self.stage.strategy),
                    memories.get(index),
                )
                for index, each in enumerate(episodes)
            ]
            for each, said in zip(episodes, answer(prompts, turn), strict=True):
                each.turns.append(said)
                each.messages += as_messages(each.row.texts[turn]) if teacher_forcing else said.messages[-2:]
                if turn < self.stage.interactions:
                    each.written.append(
                        each.row.sequences[turn].ids
                        if teacher_forcing
                        else self.form.closed(said.sequences[0].ids)
                    )
        return memories

    def _write(self, memories: dict[int, Tensor], interactions: dict[int, Ids]) -> None:
        places = list(interactions)
        for run in Cutter([[each] for each in interactions.values()], share_prefixes=False).under(
            self.pack_tokens
        ):
            chosen = [places[index] for index in run]
            written = self.runner.write(
                [interactions[each] for each in chosen], torch.stack([memories[each] for each in chosen])
            )
            memories.update(zip(chosen, written, strict=True))
