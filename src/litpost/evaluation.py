"""Scores models and scripted policies on the same rows, with no training."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from litpost.algorithms.trainer_settings import COMPUTE_TYPES
from litpost.data import ChatData, ChatFormat, Prompt, Row
from litpost.data.examples import CANNOT_TRUNCATE_PROMPTS
from litpost.environments.factory import EnvironmentSource
from litpost.errors import require, require_choice, require_count
from litpost.graders import Grader
from litpost.graders.interface import GraderFunction
from litpost.graders.panel import DEFAULT_TIMEOUT
from litpost.hardware import default_device, default_precision
from litpost.models.loading import ModelSource, TokenizerSource, hub_options
from litpost.rollout import ModelAgent, Player, ScriptedAgent
from litpost.rollout.agents import Agent
from litpost.rollout.scoring import Evaluation, Scoring
from litpost.sampling import SamplingRules
from litpost.sampling.frozen import FrozenModel


class Evaluator:
    """Plays the data's validation rows, or else its training rows. The options are those of `GRPO`.

    Args:
        data: The rows.
        graders: Functions with the signature of TRL's reward functions, or `Grader` objects.
        grader_weights: The reward is the sum of the scores times these.
        environment: Takes turns with the model.
        max_new_tokens: The most tokens in a completion, or in one turn.
        max_turns: The most assistant turns in an episode.
        max_episode_tokens: The most tokens in an episode's context.
        rerender_history: Follow a chat template that rewrites earlier turns.
        stop_ids: Tokens that end a completion, besides those that the model declares.
        stop_strings: Text that ends a completion.
        temperature: 0 is greedy.
        samples: Episodes for each row. Above 1, pass@k is given for the powers of two up to it, and for it.
        pass_reward: The least reward that passes, where there is no environment's `success`.
        limit: Play only this many rows, the first.
        timeout: The deadline of each call to a grader or an environment, in seconds.
        precision: Defaults to bf16 where the hardware has it.
        trust_remote_code: Let the models' repositories run their own code.
    """

    def __init__(
        self,
        data: ChatData,
        graders: list[Grader | GraderFunction] | None = None,
        grader_weights: list[float] | None = None,
        environment: EnvironmentSource | None = None,
        max_new_tokens: int = 512,
        max_turns: int | None = None,
        max_episode_tokens: int | None = None,
        rerender_history: bool = False,
        stop_ids: list[int] | None = None,
        stop_strings: list[str] | None = None,
        temperature: float = 0.0,
        samples: int = 1,
        pass_reward: float = 1.0,
        limit: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        precision: Literal["32-true", "bf16-mixed", "bf16-true", "16-mixed"] | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        require(isinstance(data, ChatData), "Give the data as ChatData(validation=...).")
        require_count("samples", samples)
        require(
            samples == 1 or temperature or environment, "Greedy samples are all alike: set a temperature too."
        )
        require_count("limit", 1 if limit is None else limit)
        require(data.long_rows != "truncate", CANNOT_TRUNCATE_PROMPTS)
        require_choice("precision", precision := precision or default_precision(), COMPUTE_TYPES)
        self.data, self.limit, self.trust_remote_code = data, limit, trust_remote_code
        self.scoring = Scoring(samples, data.validation_batch_size, pass_reward)
        self.player = Player(graders, grader_weights, environment, max_turns, timeout, max_failures=1)
        self.rules = SamplingRules(
            max_new_tokens,
            temperature,
            stop_ids=tuple(stop_ids or ()),
            stop_strings=tuple(stop_strings or ()),
        )
        self.max_episode_tokens, self.rerender_history = max_episode_tokens, rerender_history
        self._rows: list[Row] = []
        self.device, self.dtype = default_device(), COMPUTE_TYPES[precision]

    @property
    def baselines(self) -> tuple[str, ...]:
        return getattr(self.player.environments and self.player.environments.source, "baselines", ())

    def __call__(
        self,
        model: ModelSource,
        tokenizer: TokenizerSource | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Evaluation:
        """`model` is a Hub name, a folder, a loaded model, or one of the environment's baselines."""
        agent, prompts = self._prepare(model, tokenizer)
        self.player.graders.place(self.device, self.dtype)
        evaluation = self.scoring.of(self.player, agent, prompts, on_progress)
        evaluation.require_some_success()
        return evaluation

    def _prepare(self, model: ModelSource, tokenizer: TokenizerSource | None) -> tuple[Agent, list[Prompt]]:
        agent: Agent
        chat: ChatFormat | None = None
        room = None
        if isinstance(model, str) and model in self.baselines:
            agent = ScriptedAgent(model, self.player.timeout)
        else:
            with hub_options(self.trust_remote_code):
                frozen = FrozenModel(model, "model", tokenizer)
            frozen.place(self.device, self.dtype)
            chat, room = self.data.chat_format(frozen.chat), self.rules.room_for_prompt(frozen.context_length)
            rules = replace(self.rules, stop_ids=(*frozen.stop_ids, *self.rules.stop_ids))
            most_tokens = min(filter(None, (self.max_episode_tokens, frozen.context_length)), default=None)
            agent = ModelAgent(frozen.sampler, chat, rules, most_tokens, self.rerender_history)
        split = "validation" if "validation" in self.data.sources else "train"
        jobs = self.data.jobs(self.data.sources[split], self.player.encode, chat, room)
        prompts = list(self.data.prepared(None, jobs)[: self.limit])
        self._rows = self._rows or [each.row for each in prompts]
        require(
            self._rows == [each.row for each in prompts],
            f"{model!s:.80} would skip other rows than the one before it. Take those rows out of the data.",
        )
        return agent, prompts
