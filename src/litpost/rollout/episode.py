"""An episode while it is played, and the calls into its environment."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

from litpost.data import Prompt
from litpost.data.chat import Message, Tools
from litpost.data.rows import as_turns, content_in, tools_in
from litpost.deadlines import Pending, Worker, account_of, free_event_loop, settled
from litpost.environments import Environment, Step
from litpost.errors import require
from litpost.rollout.trajectory import Trajectory
from litpost.seeding import Seed, generator


class Episode:
    """With no environment, it is the prompt and one reply.

    Attributes:
        context: The messages that the model sees, which are all of them unless the history was replaced.
        row_key: Its row, as seeds know it.
        news: How many of those came after its last turn. None if it must read them all anew.
    """

    def __init__(self, row: int, sample: int, prompt: Prompt, first_row: int = 0) -> None:
        self.prompt, self.row_key = prompt, first_row + row
        self.trajectory = Trajectory(row, sample, list(as_turns(prompt.content, "user")))
        self.opening = self.context = list(self.trajectory.messages)
        self.trajectory.opening = len(self.opening)
        self.news: int | None = None
        self.tools: Tools = None
        self.environment: Environment | None = None
        self.worker: Worker | None = None
        self.is_live, self.was_scored = True, False

    def fail(self, error: str) -> None:
        self.trajectory.error, self.is_live = self.trajectory.error or error, False

    def add(self, messages: list[Message]) -> None:
        self.trajectory.messages += messages
        self.context = self.context + messages

    # These run on the episode's own thread, and change the episode only through what they return.

    def open(self, factory: Callable[[], Environment], seed: Seed) -> Callable[[], None]:
        self.environment = environment = factory()
        environment.rng = generator((*seed, self.row_key))
        row = copy.deepcopy(self.prompt.row)
        opening = settled(environment.reset(row))
        require(opening or self.prompt.content, "reset gave no opening, and the row has no 'prompt'.")
        messages = as_turns(
            content_in({"opening": opening}, "opening") if opening else self.prompt.content, "user"
        )
        require(messages[-1]["role"] != "assistant", "an episode cannot open with the assistant's own text.")
        tools = environment.tools or tools_in(row)

        def apply() -> None:
            self.opening, self.context, self.trajectory.messages = (list(messages) for _ in range(3))
            self.tools, self.trajectory.opening = tools, len(messages)

        return apply

    def step(self) -> Callable[[], None]:
        assert self.environment is not None
        step = settled(self.environment.step(copy.deepcopy(self.context[-1])))
        require(isinstance(step, Step), f"step must return a Step, not {type(step).__name__}.")
        score, observation = _checked(step.score), step.observation
        messages = (
            []
            if observation is None
            else as_turns(content_in({"observation": observation}, "observation"), "user")
        )
        require(
            step.replaces_history or all(each["role"] in ("user", "tool") for each in messages),
            "an observation holds only user and tool messages.",
        )

        def apply() -> None:
            self._add_score(score)
            self.add(messages)
            self.news, self.is_live = len(messages), bool(messages) and not step.done
            if step.replaces_history:
                self.context, self.news = messages, None

        return apply

    def conclude(self) -> Callable[[], None]:
        assert self.environment is not None
        score = _checked(settled(self.environment.final_score()))
        given = settled(self.environment.metrics())
        for name, value in given.items():
            require(hasattr(value, "__float__"), f"its metric {name!r} must be a number, not {value!r:.40}.")
        metrics = {str(name): float(value) for name, value in given.items()}

        def apply() -> None:
            self._add_score(score)
            self.trajectory.metrics = metrics

        return apply

    def close(self) -> Callable[[], None]:
        if self.environment is not None:
            settled(self.environment.close())
        return lambda: None

    def _add_score(self, score: float | None) -> None:
        if score is not None:
            self.trajectory.turn_scores[-1] += score
            self.was_scored = True


def call_together(
    episodes: Sequence[Episode], call: Callable[[Episode], Callable[[], None]], seconds: float
) -> None:
    """Calls for all episodes at once, and takes the results in order. A failure ends its episode."""
    pending: list[Pending] = []
    for episode in episodes:
        episode.worker = episode.worker or Worker(seconds)
        pending.append(episode.worker.start(lambda episode=episode: call(episode)))  # type: ignore[misc]
    for episode, each in zip(episodes, pending, strict=True):
        try:
            each.result()()
        except Exception as error:
            episode.fail(f"The environment raised {account_of(error)}")
            if isinstance(error, TimeoutError):
                free_event_loop()
            if episode.worker and not each.future.done():  # Its thread is stuck, and `close` is yet to come.
                episode.worker.retire()
                episode.worker = None


def _checked(score: Any) -> float | None:
    require(
        score is None or (hasattr(score, "__float__") and math.isfinite(score)),
        f"a score is a finite number or None, not {score!r}.",
    )
    return None if score is None else float(score)
