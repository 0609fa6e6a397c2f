"""What the model says to the same prompts, as the run goes on."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from statistics import fmean, pstdev
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from litpost.algorithms import OnlineModule
from litpost.algorithms.trainer_settings import data_of
from litpost.callbacks.periodic import Periodic, write_trajectories
from litpost.conversations import message_text
from litpost.data import Prompt
from litpost.data.chat import Message
from litpost.data.examples import as_prompt_row
from litpost.errors import RowError, UsageError, require, require_count
from litpost.rollout import Player, Trajectory
from litpost.seeding import Purpose, derive_seed
from litpost.tracking.media import log_scalars, log_table

_MOST_TRIED = 100


class GenerateSamples(Periodic):
    """A table of system prompt, prompt and response: before the first update, at an interval, and at the end.

    Args:
        prompts: Texts or lists of messages. By default, the first rows of validation, or of training.
        count: How many rows, if `prompts` is not given. Defaults to 4.
        max_new_tokens: Defaults to the algorithm's, or to 256.
        temperature: 0 is greedy.
        every_n_train_steps: After each multiple of this step.
        every_fraction: Each time this fraction of the run is done.
    """

    kinds = ("samples",)

    def __init__(
        self,
        prompts: list[str | list[dict[str, Any]]] | None = None,
        count: int | None = None,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        every_n_train_steps: int | None = None,
        every_fraction: float | None = None,
    ) -> None:
        super().__init__(every_n_train_steps, every_fraction)
        require(
            prompts is None or (isinstance(prompts, list) and prompts),
            "prompts must be a list of at least one.",
        )
        require(prompts is None or count is None, "count cannot apply with prompts.")
        require_count("count", 4 if count is None else count)
        self.prompts, self.count, self.max_new_tokens, self.temperature = (
            prompts,
            count or 4,
            max_new_tokens,
            temperature,
        )

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        require(
            not pl_module.trains_classifier, "GenerateSamples cannot apply: a reward model writes no text."
        )
        plays = self.prompts is None and isinstance(pl_module, OnlineModule) and not pl_module.is_reactive
        self._player = pl_module.player.tolerant() if plays else Player.ungraded()
        self._rules = pl_module.generation_rules(self.max_new_tokens, self.temperature)
        try:
            given = [self._player.encode({"prompt": each}, pl_module.chat) for each in self.prompts or ()]
        except RowError as error:
            raise UsageError(f"GenerateSamples cannot use a prompt: {error}.") from None
        room = self._rules.room_for_prompt(pl_module.conversation_limit) or math.inf
        longest = max((each.length for each in given), default=0)
        require(
            longest <= room,
            f"A prompt of GenerateSamples has {longest} tokens, and max_new_tokens leaves {room}.",
        )
        self._prompts = given or list(islice(self._from_data(trainer, pl_module, room), self.count))
        require(self._prompts, "GenerateSamples found no row with a prompt. Give it prompts of its own.")

    def _from_data(self, trainer: Trainer, module: Any, room: float) -> Iterator[Prompt]:
        data = data_of(trainer)
        source = data.sources.get("validation") or data.sources["train"]
        for job in data.jobs(
            source, lambda row, chat: self._player.encode(as_prompt_row(row), chat), module.chat, None
        ):
            outcomes = replace(job, max_length=None).outcomes()
            yield from (
                each.example
                for each in islice(outcomes, _MOST_TRIED * self.count)
                if each.example and each.length <= room
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.global_step:
            self.act_once(trainer, pl_module)

    def act(self, trainer: Trainer, module: Any) -> None:
        occasion = replace(
            module.occasion(derive_seed(Purpose.GENERATION)), log_metric=lambda name, value: None
        )
        with isolate_rng():
            samples = self._player.play(module.agent(self._rules), self._prompts, 1, occasion)
        write_trajectories(trainer, "samples", samples)
        log_table(
            trainer, "samples/table", ("system", "prompt", "response", "tokens"), list(map(_row, samples))
        )
        lengths = [each.sampled_tokens for each in samples]
        figures = {"tokens": fmean(lengths), "tokens_std": pstdev(lengths), "tokens_max": max(lengths)}
        figures["truncated"] = fmean(not each.finished for each in samples)
        log_scalars(trainer, {f"samples/{name}": value for name, value in figures.items()})


def _row(sample: Trajectory) -> tuple[str, str, str, int]:
    opening, rest = sample.messages[: sample.opening], sample.messages[sample.opening :]
    system, prompt = (
        [each for each in opening if (each["role"] == "system") == wanted] for wanted in (True, False)
    )
    return _text(system), _text(prompt), _text(rest), sample.sampled_tokens


def _text(messages: list[Message]) -> str:
    texts = [f"{each['role']}: " * (len(messages) > 1) + message_text(each) for each in messages]
    return "\n".join(texts)
