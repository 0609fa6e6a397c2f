"""Play, grade, gather."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

from lightning.pytorch.utilities import rank_zero_warn

from litpost.data import ChatFormat, Prompt, Row
from litpost.data.rows import has_prompt, prompt_in
from litpost.data.sequences import as_ids
from litpost.data.tool_calls import CallFormat
from litpost.distributed import Ranks
from litpost.environments import Tools
from litpost.environments.factory import EnvironmentFactory, EnvironmentSource
from litpost.errors import RowError, UsageError, printable, require, require_between, require_count
from litpost.graders import Grader, Panel, TrainerState
from litpost.graders.interface import GraderFunction
from litpost.graders.panel import DEFAULT_TIMEOUT
from litpost.rollout.agents import Agent
from litpost.rollout.episode import Episode, call_together
from litpost.rollout.trajectory import Trajectory
from litpost.seeding import Seed

DEFAULT_MAX_TURNS = 16


class RolloutError(UsageError):
    """Too many samples failed."""


@dataclass(frozen=True)
class Occasion:
    """What a rollout is part of."""

    seed: Seed
    ranks: Ranks = Ranks()  # noqa: RUF009
    state: TrainerState = TrainerState()  # noqa: RUF009
    log_metric: Callable[[str, float], None] = lambda name, value: None
    timing: Callable[[str], AbstractContextManager[Any]] = nullcontext
    first_row: int = 0  # Of the data, so that where batches are cut changes no seed.


class Player:
    """Plays rows with any agent. See `OnlineModule` for the arguments."""

    def __init__(
        self,
        graders: Sequence[Grader | GraderFunction] | None,
        grader_weights: Sequence[float] | None,
        environment: EnvironmentSource | None,
        max_turns: int | None,
        timeout: float,
        max_failures: float,
        needs_reward: bool = True,
    ) -> None:
        require(
            max_turns is None or environment is not None, "max_turns cannot apply without an environment."
        )
        require_between(0, 1, max_failures=max_failures)
        self.graders = Panel(graders or [], grader_weights, timeout)
        self.environments = None if environment is None else EnvironmentFactory(environment)
        self.max_turns = 1 if environment is None else DEFAULT_MAX_TURNS if max_turns is None else max_turns
        require_count("max_turns", self.max_turns)
        has_reward = self.graders.weights or (environment is not None and type(environment) is not Tools)
        require(
            has_reward or not needs_reward,
            "Nothing would give a reward: set graders with some weight, or an environment that scores.",
        )
        self._reads_calls = False
        self.timeout = timeout
        self.max_failures = max_failures

    @classmethod
    def ungraded(cls) -> Self:
        """Samples one reply, and gives it no reward."""
        return cls(None, None, None, None, DEFAULT_TIMEOUT, max_failures=1, needs_reward=False)

    def tolerant(self) -> Self:
        """The same player, which counts failures and never stops for them."""
        player = copy.copy(self)
        player.max_failures = 1
        return player

    def encode(self, row: Row, chat: ChatFormat | None) -> Prompt:
        """An environment may write the opening itself. A scripted agent has no `chat`."""
        require(
            not (chat and self.environments) or chat.wraps_strings,
            "An environment needs a tokenizer with a chat template, and raw_prompts: false.",
        )
        if self.environments and any(
            each is not None for each in (row.get("chat_template_kwargs") or {}).values()
        ):
            raise RowError("its own 'chat_template_kwargs' cannot apply with an environment. Set ChatData's")
        if chat and (has_prompt(row) or self.environments is None):
            prompt = Prompt.from_row(row, chat)
        else:
            columns = {name: value for name, value in row.items() if name != "prompt"}
            prompt = Prompt(as_ids([]), prompt_in(row) if has_prompt(row) else "", columns)
        if self.environments:
            self.environments.check(row)
            if chat and (tools := getattr(self.environments.source, "tools", None)) and not self._reads_calls:
                self._reads_calls = bool(CallFormat(chat, tools))  # Refuses now what every episode would.
        self.graders.check(dict(prompt.columns) | ({"environments": None} if self.environments else {}))
        return prompt

    def play(
        self, agent: Agent, prompts: Sequence[Prompt], samples: int, occasion: Occasion
    ) -> list[Trajectory]:
        """`samples` trajectories for each prompt, in order. Each rank plays a share and gets them all."""
        places = occasion.ranks.share(
            [(row, sample) for row in range(len(prompts)) for sample in range(samples)]
        )
        episodes = [Episode(row, sample, prompts[row], occasion.first_row) for row, sample in places]
        try:
            with occasion.timing("environment" if self.environments else "sampling"):
                self._take_turns(agent, episodes, occasion)
            with occasion.timing("grading"):
                self._grade([each for each in episodes if not each.trajectory.error], prompts, occasion)
        finally:
            if self.environments:
                call_together(episodes, Episode.close, self.timeout)
                for worker in filter(None, (each.worker for each in episodes)):
                    worker.retire()
        shares = occasion.ranks.gather([each.trajectory for each in episodes])
        trajectories = [trajectory for share in shares for trajectory in share]
        self._account_for_failures(trajectories, prompts)
        return trajectories

    def _take_turns(self, agent: Agent, episodes: list[Episode], occasion: Occasion) -> None:
        seed = occasion.seed
        if factory := self.environments:
            call_together(episodes, lambda episode: episode.open(factory, seed), self.timeout)
        with agent.session(len(episodes)):
            for turn in range(self.max_turns):
                if not (live := [each for each in episodes if each.is_live]):
                    break
                with occasion.timing("sampling"):
                    agent.act(live, seed, turn, turn == self.max_turns - 1)
                live = [each for each in live if each.is_live]
                for episode in live:
                    episode.trajectory.turn_scores.append(0.0)
                if factory:
                    call_together(live, Episode.step, self.timeout)
        if factory:
            for episode in episodes:
                episode.trajectory.out_of_turns = episode.is_live
            call_together(
                [each for each in episodes if not each.trajectory.error], Episode.conclude, self.timeout
            )

    def _grade(self, episodes: list[Episode], batch: Sequence[Prompt], occasion: Occasion) -> None:
        if not episodes:
            return
        # Named from the whole batch, so that a grader sees the same keywords on every rank.
        names = dict.fromkeys(name for prompt in batch for name in prompt.columns)
        keywords: dict[str, Any] = {
            name: [each.prompt.columns.get(name) for each in episodes] for name in names
        }
        views = [_for_graders(each) for each in episodes]
        keywords |= {name: [view[name] for view in views] for name in views[0]}
        keywords |= {"trainer_state": occasion.state, "log_metric": occasion.log_metric}
        for episode, grades in zip(episodes, self.graders.grade(keywords), strict=True):
            record, total = episode.trajectory, self.graders.total(grades)
            record.grades, record.extras, record.error, record.reward = (
                grades,
                total.extras,
                total.error,
                float(total),
            )
            # With no graders, an episode that never scored has earned 0. Tools alone never score.
            can_score = episode.environment is not None and not isinstance(episode.environment, Tools)
            earned_nothing = can_score and not self.graders.weights
            if not total.error and (episode.was_scored or earned_nothing):
                record.reward = sum(record.turn_scores) + (0.0 if math.isnan(total) else float(total))

    def _account_for_failures(self, trajectories: list[Trajectory], prompts: Sequence[Prompt]) -> None:
        failed = [each for each in trajectories if each.error]
        for each in failed:
            each.reward = math.nan
        errors = [(each, each.error) for each in failed]
        errors += [
            (each, grade.error) for each in trajectories for grade in each.grades.values() if grade.error
        ]
        if errors:
            first, error = errors[0]
            account = (
                f"{str(error).removesuffix('.')}. That was sample {first.sample} of the row "
                f"{prompts[first.row].row!r:.200}"
                + (f", whose last reply was {first.text!r:.200}." if first.turn_scores else ".")
            )
            if len(failed) > self.max_failures * len(trajectories):
                raise RolloutError(
                    f"{len(failed)} of {len(trajectories)} samples failed, "
                    f"which is over max_failures={self.max_failures}. {account}"
                )
            count = len({each for each, _ in errors})
            rank_zero_warn(printable(f"A call failed for {count} of {len(trajectories)} samples. {account}"))


def _for_graders(episode: Episode) -> dict[str, Any]:
    """As TRL gives them: text for a prompt that is text, and otherwise messages."""
    record, environment = episode.trajectory, episode.environment
    is_text = environment is None and isinstance(episode.prompt.content, str)
    return {
        "prompts": episode.prompt.content if is_text else episode.opening,
        "completions": record.text if is_text else record.messages[len(episode.opening) :],
        "completion_ids": [id_ for each in record.sequences for id_ in each.ids[each.trained].tolist()],
    } | ({} if environment is None else {"environments": environment.subject})
