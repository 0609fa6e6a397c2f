"""The base of algorithms that learn from their own samples."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn

from litpost.algorithms.base import PostTrainingModule
from litpost.data import Batch, ChatData, ChatFormat, Prompt, Row
from litpost.data.examples import CANNOT_TRUNCATE_PROMPTS
from litpost.environments.factory import EnvironmentSource
from litpost.errors import require, require_count
from litpost.graders import Combined, Grader
from litpost.graders.interface import GraderFunction
from litpost.graders.panel import DEFAULT_TIMEOUT
from litpost.models import vocabulary_size
from litpost.models.loading import ModelSource
from litpost.rollout import ModelAgent, Player, Trajectory
from litpost.rollout.statistics import per_sample, spreads
from litpost.sampling import SamplingRules
from litpost.seeding import Purpose, Seed, derive_seed


class OnlineModule(PostTrainingModule):
    """Samples and grades. Validation grades one greedy reply, or episode, for each row.

    `trajectories` holds those of the last step, and of the last validation.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        graders: Functions with the signature of TRL's reward functions, or `Grader` objects.
        grader_weights: The reward is the sum of the scores times these. Each defaults to 1.
        max_new_tokens: The most tokens in a completion, or in one turn.
        temperature: For sampling, and for the log-probabilities that are trained.
        top_k: Sample from this many likeliest tokens only.
        top_p: Sample from the likeliest tokens that together have this probability.
        stop_ids: Tokens that end a completion, besides those that the model declares.
        stop_strings: Text that ends a completion. It stays part of the completion.
        sampler_cache_gb: The most memory for the sampler's cache. Rows that do not fit wait their turn.
            Defaults to 2 on a CPU, and to half of the free memory on CUDA.
        environment: Takes turns with the model. It is copied, or called, for each episode.
        max_turns: The most assistant turns in an episode. Defaults to 16.
        max_episode_tokens: The most tokens in an episode's context. Defaults to what the model allows.
        rerender_history: Follow a chat template that rewrites earlier turns, and do not only add to them.
        timeout: The deadline of each call to a grader or an environment, in seconds.
        max_failures: The run stops if more than this share of a batch's samples fail.
    """

    takes_ratios = True
    encoding_options = ("graders",)
    uncompared_options = PostTrainingModule.uncompared_options | {"timeout", "max_failures"}

    def __init__(
        self,
        actor: ModelSource,
        graders: list[Grader | GraderFunction] | None = None,
        grader_weights: list[float] | None = None,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        stop_ids: list[int] | None = None,
        stop_strings: list[str] | None = None,
        sampler_cache_gb: float | None = None,
        environment: EnvironmentSource | None = None,
        max_turns: int | None = None,
        max_episode_tokens: int | None = None,
        rerender_history: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        max_failures: float = 0.5,
        **kwargs: Any,
    ) -> None:
        require(
            temperature > 0, f"temperature must be above 0, or every sample is the same; got {temperature}."
        )
        require(not isinstance(stop_strings, str), "stop_strings must be a list of strings.")
        require(sampler_cache_gb is None or sampler_cache_gb > 0, "sampler_cache_gb must be above 0.")
        require(
            environment is not None or (max_episode_tokens is None and not rerender_history),
            "max_episode_tokens and rerender_history cannot apply without an environment.",
        )
        if max_episode_tokens is not None:
            require_count("max_episode_tokens", max_episode_tokens)
        rules = SamplingRules(
            max_new_tokens,
            temperature,
            top_k,
            top_p,
            tuple(map(int, stop_ids or ())),
            tuple(stop_strings or ()),
        )
        player = Player(graders, grader_weights, environment, max_turns, timeout, max_failures)
        super().__init__(actor, **kwargs)
        vocabulary = vocabulary_size(self.actor)
        require(
            all(0 <= id_ < vocabulary for id_ in rules.stop_ids),
            f"stop_ids must be from 0 to {vocabulary - 1}.",
        )
        self.player = player
        self.trajectories: dict[str, list[Trajectory]] = {"train": [], "val": []}
        self.rules = rules
        self.max_episode_tokens = max_episode_tokens
        self.rerender_history = rerender_history
        self.cache_bytes = None if sampler_cache_gb is None else math.ceil(sampler_cache_gb * 2**30)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((*super().stop_ids, *self.rules.stop_ids)))

    def generation_rules(self, max_new_tokens: int | None, temperature: float) -> SamplingRules:
        limit = self.rules.max_new_tokens if max_new_tokens is None else max_new_tokens
        return replace(self.rules, max_new_tokens=limit, temperature=temperature, stop_ids=self.stop_ids)

    def agent(self, rules: SamplingRules) -> ModelAgent:
        most_tokens = min(filter(None, (self.max_episode_tokens, self.conversation_limit)), default=None)
        return ModelAgent(self.sampler, self.chat, rules, most_tokens, self.rerender_history)

    def encode(self, row: Row, chat: ChatFormat) -> Prompt:
        return self.player.encode(row, chat)

    def encoding_key(self) -> Any:
        """Which rows are usable depends on the graders. A check that is not ours may depend on anything."""
        members = self.player.graders.members.values()
        checks = (getattr(each.grader, "check", Grader.check) for each in members)
        is_known = all(each.__module__.startswith("litpost.") for each in checks) and not any(
            isinstance(each.grader, Combined) for each in members
        )
        key = super().encoding_key() if is_known and not self.player.environments else None
        return key and [key, [each.required for each in members]]

    def check_data(self, data: ChatData) -> None:
        require(self.is_reactive or data.long_rows != "truncate", CANNOT_TRUNCATE_PROMPTS)

    def players(self) -> list[Player]:
        return [self.player]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        for player in self.players():
            player.graders.place(self.trainer.strategy.root_device, self.runners.dtype)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        for player in self.players():
            player.graders.place(torch.device("cpu"), torch.float32)

    def max_row_length(self) -> int | None:
        return self.rules.room_for_prompt(self.context_length)

    def rollout(self, batch: Batch[Prompt], samples: int, round_: int = 0) -> list[Trajectory]:
        """`samples` graded trajectories for each prompt, in order and the same on every rank."""
        seed = derive_seed(Purpose.ROLLOUT, batch.index, round_)
        trajectories = self._play(batch, samples, self.rules.temperature, seed)
        if all(math.isnan(each.reward) for each in trajectories):
            rank_zero_warn("Nothing scored any completion in a step, so its reward taught nothing.")
        self.record("log_prob", np.concatenate([each.sampler_log_probs for each in trajectories]))
        generated = sum(each.sampled_tokens for each in trajectories)
        whole = sum(len(sequence.ids) for each in trajectories for sequence in each.sequences)
        self.token_counts.update(generated=generated, prompt=whole - generated)
        return trajectories

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.trajectories["train"] = []
        super().on_train_batch_start(batch, batch_idx)

    def on_validation_epoch_start(self) -> None:
        self.trajectories["val"] = []
        super().on_validation_epoch_start()

    def evaluate(self, batch: Batch[Prompt]) -> None:
        self._play(batch, 1, 0.0, derive_seed(Purpose.VALIDATION, 0))

    def _play(self, batch: Batch[Prompt], samples: int, temperature: float, seed: Seed) -> list[Trajectory]:
        with self.clock.timing("sampling"):
            agent = self.agent(self.generation_rules(None, temperature))
        # An outage during validation must not cost the steps before it.
        is_tolerant = self.trainer.validating and self.trainer.state.fn == "fit" and self.global_step > 0
        player = self.player.tolerant() if is_tolerant else self.player
        kept = self.trajectories["train" if self.trainer.training else "val"]
        first_row = kept[-1].row + 1 if kept else 0
        occasion = replace(self.occasion(seed), first_row=0 if self.trainer.training else first_row)
        trajectories = player.play(agent, batch.examples, samples, occasion)
        kept += [replace(each, row=first_row + each.row) for each in trajectories]
        values = per_sample(trajectories, bool(self.player.environments))
        for name, each in (values | (spreads(values) if self.trainer.training else {})).items():
            self.record(name, each)
        return trajectories
