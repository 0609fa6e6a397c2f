"""The base of algorithms that learn from their own samples."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn

from litpost.algorithms.base import PostTrainingModule
from litpost.algorithms.trainer_settings import data_of, total_steps
from litpost.data import Batch, ChatFormat, Prompt, Row
from litpost.data.examples import CANNOT_TRUNCATE_PROMPTS
from litpost.errors import require
from litpost.graders import Grader, Panel, TrainerState
from litpost.graders.interface import GraderFunction
from litpost.models import vocabulary_size
from litpost.models.loading import ModelSource
from litpost.rollout import Player, Trajectory
from litpost.sampling import SamplingRules
from litpost.seeding import Purpose, Seed, derive_seed


class OnlineModule(PostTrainingModule):
    """Samples and grades. Validation grades one greedy reply to each prompt.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        graders: Functions with the signature of TRL's reward functions, or `Grader` objects.
        grader_weights: The reward is the sum of the scores times these. Each defaults to 1.
        max_new_tokens: The most tokens in a completion.
        temperature: For sampling, and for the log-probabilities that are trained.
        top_k: Sample from this many likeliest tokens only.
        top_p: Sample from the likeliest tokens that together have this probability.
        stop_ids: Tokens that end a completion, besides those that the model declares.
        stop_strings: Text that ends a completion. It stays part of the completion.
        sampler_cache_gb: The most memory for the sampler's cache. Rows that do not fit wait their turn.
            Defaults to 2 on a CPU, and to half of the free memory on CUDA.
    """

    takes_ratios = True

    def __init__(
        self,
        actor: ModelSource,
        graders: list[Grader | GraderFunction],
        grader_weights: list[float] | None = None,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        stop_ids: list[int] | None = None,
        stop_strings: list[str] | None = None,
        sampler_cache_gb: float | None = None,
        **kwargs: Any,
    ) -> None:
        require(
            temperature > 0, f"temperature must be above 0, or every sample is the same; got {temperature}."
        )
        require(not isinstance(stop_strings, str), "stop_strings must be a list of strings.")
        require(sampler_cache_gb is None or sampler_cache_gb > 0, "sampler_cache_gb must be above 0.")
        rules = SamplingRules(
            max_new_tokens,
            temperature,
            top_k,
            top_p,
            tuple(map(int, stop_ids or ())),
            tuple(stop_strings or ()),
        )
        panel = Panel(graders, grader_weights)
        super().__init__(actor, **kwargs)
        vocabulary = vocabulary_size(self.actor)
        require(
            all(0 <= id_ < vocabulary for id_ in rules.stop_ids),
            f"stop_ids must be from 0 to {vocabulary - 1}.",
        )
        self.graders = panel
        self.rules = rules
        self.cache_bytes = None if sampler_cache_gb is None else math.ceil(sampler_cache_gb * 2**30)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((*super().stop_ids, *self.rules.stop_ids)))

    def generation_rules(self, max_new_tokens: int, temperature: float) -> SamplingRules:
        return replace(
            self.rules, max_new_tokens=max_new_tokens, temperature=temperature, stop_ids=self.stop_ids
        )

    def encode(self, row: Row, chat: ChatFormat) -> Prompt:
        prompt = Prompt.from_row(row, chat)
        self.graders.check(prompt.columns)
        return prompt

    def setup(self, stage: str) -> None:
        super().setup(stage)
        require(data_of(self.trainer).long_rows != "truncate", CANNOT_TRUNCATE_PROMPTS)
        self.graders.place(self.trainer.strategy.root_device, self.runners.dtype)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self.graders.place(torch.device("cpu"), torch.float32)

    def max_row_length(self) -> int | None:
        """Leaves room in the context for the completion."""
        if (context := super().max_row_length()) is None:
            return None
        require(
            self.rules.max_new_tokens < context,
            f"max_new_tokens={self.rules.max_new_tokens} leaves no room for a prompt: "
            f"the model takes {context} tokens.",
        )
        return context - self.rules.max_new_tokens

    def rollout(self, batch: Batch[Prompt], samples: int, round_: int = 0) -> list[Trajectory]:
        """`samples` graded trajectories for each prompt, in order and the same on every rank."""
        seed = derive_seed(Purpose.ROLLOUT, batch.index, round_)
        trajectories = self._play(batch, samples, self.rules.temperature, seed)
        if rewards := [each.reward for each in trajectories if not math.isnan(each.reward)]:
            self.record("reward_std", float(np.std(rewards)))
        else:
            rank_zero_warn("No grader scored any completion in a step, so its reward taught nothing.")
        self.record("log_prob", np.concatenate([each.sampler_log_probs for each in trajectories]))
        self.step_tokens += sum(trajectory.sampled_tokens for trajectory in trajectories)
        return trajectories

    def evaluate(self, batch: Batch[Prompt]) -> None:
        self._play(batch, 1, 0.0, derive_seed(Purpose.VALIDATION, batch.index))

    def _play(self, batch: Batch[Prompt], samples: int, temperature: float, seed: Seed) -> list[Trajectory]:
        player = Player(
            self.sampler, self.tokenizer, self.graders, self.ranks, self._trainer_state(), self._log_metric
        )
        rules = self.generation_rules(self.rules.max_new_tokens, temperature)
        trajectories = player.play(batch.examples, samples, rules, seed)
        self._record_scores("reward", [each.reward for each in trajectories])
        for name in self.graders.members:
            self._record_scores(
                f"reward/{name}", [each.scores[name] for each in trajectories], f"unscored/{name}"
            )
        self.record("completion_tokens", [each.sampled_tokens for each in trajectories])
        self.record("truncated", [not each.finished for each in trajectories])
        return trajectories

    def _record_scores(self, name: str, scores: list[float], unscored_name: str = "unscored") -> None:
        self.record(name, [score for score in scores if not math.isnan(score)])
        self.record(unscored_name, [math.isnan(score) for score in scores])

    def _log_metric(self, name: str, value: float) -> None:
        self.record(f"graders/{name}", value)

    def _trainer_state(self) -> TrainerState:
        if self.trainer.state.fn != "fit":
            return TrainerState(self.global_step)
        steps = total_steps(self.trainer)
        epoch = self.global_step / self.trainer.num_training_batches
        return TrainerState(self.global_step, int(steps) if math.isfinite(steps) else -1, epoch)
