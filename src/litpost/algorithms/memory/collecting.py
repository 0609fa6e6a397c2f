"""Collecting and grading a stage's episodes, for training and for validation."""

from abc import ABC
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from litpost.algorithms.memory.curriculum import CurriculumModule
from litpost.algorithms.memory.episodes import MemoryEpisode, MemoryPlayer
from litpost.algorithms.policy_gradient import PolicyGradientModule
from litpost.data import Batch, ChatFormat, Prompt, Row
from litpost.data.interactions import Conversation
from litpost.errors import RowError, require
from litpost.graders import Grader, Similarity
from litpost.graders.interface import GraderFunction
from litpost.models.loading import ModelSource
from litpost.rollout import Player, Trajectory
from litpost.seeding import Purpose, derive_seed, generator

_KEY = "inherited_memory"


class CollectingModule(CurriculumModule, PolicyGradientModule, ABC):
    """Each answer is graded as a completion is, with its interaction's columns.

    Args:
        actor: A reactive model: a folder, a Hub name, or a loaded one.
        graders: Of each answer. Defaults to `Similarity`.
        max_new_tokens: The most tokens in an answer.
        ablations: Also validate with the memory wiped, and with another row's.
    """

    uncompared_options = PolicyGradientModule.uncompared_options | {"ablations"}

    def __init__(
        self,
        actor: ModelSource,
        graders: list[Grader | GraderFunction] | None = None,
        max_new_tokens: int = 128,
        ablations: bool = False,
        **kwargs: Any,
    ) -> None:
        require(
            kwargs.get("environment") is None, "environment cannot apply: the rows hold the conversations."
        )
        super().__init__(actor, graders=graders or [Similarity()], max_new_tokens=max_new_tokens, **kwargs)
        self.ablations, usual = ablations, self.player
        self._players = [
            Player(each.graders, each.grader_weights, None, None, usual.timeout, usual.max_failures)
            if each.graders
            else usual
            for each in self.stages
        ]
        for member in (member for player in self._players for member in player.graders.members.values()):
            if isinstance(member.grader, Similarity):
                member.grader.read_with(self.actor.decoder.embedding, frozenset(self.form.ids.values()))
        self.episodes: list[MemoryEpisode] = []
        self._last_memories: list[Tensor] = []

    def players(self) -> list[Player]:
        return self._players

    def conversation(self, stage: int, row: Row, chat: ChatFormat) -> Conversation:
        self.rules.room_for_prompt(self.context_length)
        found = Conversation.from_row(
            row, self.form, self.stages[stage].interactions, self.rules.max_new_tokens
        )
        for turn in range(1, len(found.texts)):
            if "mode" in {*found.columns, *found.texts[turn]}:
                raise RowError("MRL gives graders a 'mode' of its own. Rename that column with `columns`")
            self._players[stage].graders.check(MemoryEpisode(found).grader_columns(turn, "multi_step"))
        return found

    def collect(self) -> list[MemoryEpisode]:
        """The step's episodes, the same on every rank."""
        stage, rows, earlier = self.stage, self.stage_batch().examples, self._last_memories
        may_inherit = earlier and self.stage_step and self.stage_epoch >= stage.random_resets_from
        draws = generator(derive_seed(Purpose.RESETS, self.global_step)).random(len(rows))
        episodes = [
            MemoryEpisode(
                row,
                earlier[index % len(earlier)] if may_inherit and draw >= stage.reset_probability else None,
            )
            for index, (row, draw) in enumerate(zip(rows, draws, strict=True))
        ]
        with self.clock.timing("sampling"):
            own = self._memory_player().play(
                episodes,
                lambda prompts, turn: self.rollout(Batch(prompts, self.global_step, ()), 1, turn),
                stage.teacher_forcing,
            )
        self._last_memories = []
        if stage.reset_probability < 1:
            self.record("inherited", [each.inherited is not None for each in episodes])
            shares = self.ranks.gather([each.to("cpu", copy=True) for each in own.values()])
            self._last_memories = [each for share in shares for each in share]
        self._record_by_interaction(episodes)
        self.tell("on_episodes", episodes)
        return episodes

    def evaluate(self, batch: Batch) -> None:
        """Greedy, from a new memory, with the model's own answers. Another stage may have more batches."""
        batches, player = self.rows[self.place.stage]["validation"], self._memory_player()
        rows, seed = batches.examples, derive_seed(Purpose.VALIDATION, batch.index)
        if not (places := range(len(rows))[batch.index * batches.size :][: batches.size]):
            return
        episodes, wiped, swapped = ([MemoryEpisode(rows[index]) for index in places] for _ in range(3))
        player.play(episodes, lambda prompts, turn: self._play(Batch(prompts, 0, ()), 1, 0.0, seed))
        self._record_by_interaction(episodes)
        self.tell("on_episodes", episodes)
        if self.ablations:
            for index, each in zip(places, swapped, strict=True):
                each.written = [rows[index - 1].sequences[0].ids]
            player.play(wiped, partial(self._ablated, "reward_wiped"), is_wiped=True)
            if len(rows) > 1:
                player.play(swapped, partial(self._ablated, "reward_swapped"))

    def _ablated(self, name: str, prompts: list[Prompt], turn: int) -> list[Trajectory]:
        occasion = replace(
            self.occasion(derive_seed(Purpose.VALIDATION)), log_metric=lambda name, value: None
        )
        answers = self.player.tolerant().play(
            self.agent(self.generation_rules(None, 0.0)), prompts, 1, occasion
        )
        self._record_rewards(name, answers)
        return answers

    def _memory_player(self) -> MemoryPlayer:
        self.player = self._players[self.place.stage]
        return MemoryPlayer(self.reactive, self.form, self.ranks, self.pack_tokens, self.stage)

    def _record_by_interaction(self, episodes: list[MemoryEpisode]) -> None:
        for turn in range(self.stage.interactions):
            self._record_rewards(f"interactions/{turn + 1}/reward", [each.turns[turn] for each in episodes])

    def _record_rewards(self, name: str, answers: list[Trajectory]) -> None:
        self.record(name, [each.reward for each in answers if not np.isnan(each.reward)])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[_KEY] = self._last_memories

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._last_memories = [each.to("cpu", copy=True) for each in checkpoint[_KEY]]
