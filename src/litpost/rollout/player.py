"""Sample, grade, gather."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from litpost.data import Prompt, TokenSequence
from litpost.distributed import Ranks
from litpost.graders import Panel, TrainerState
from litpost.rollout.trajectory import Trajectory
from litpost.sampling import Request, Sampler, SamplingRules
from litpost.sampling.stops import completion_text
from litpost.seeding import Seed


@dataclass(frozen=True)
class Player:
    sampler: Sampler
    tokenizer: PreTrainedTokenizerBase
    graders: Panel
    ranks: Ranks
    state: TrainerState
    log_metric: Callable[[str, float], None]

    def play(
        self, prompts: Sequence[Prompt], samples: int, rules: SamplingRules, seed: Seed
    ) -> list[Trajectory]:
        """`samples` trajectories for each prompt, in order. Each rank plays a share and gets them all."""
        places = self.ranks.share([(row, sample) for row in range(len(prompts)) for sample in range(samples)])
        requests = [Request(prompts[row].ids, (*seed, row, sample)) for row, sample in places]
        completions = self.sampler.sample(requests, rules)
        trajectories = [
            Trajectory(
                row,
                sample,
                [TokenSequence.of_completion(prompts[row].ids, completion.ids)],
                np.array(completion.log_probs, dtype=np.float32),
                completion_text(completion.ids, rules, self.tokenizer),
                completion.finished,
            )
            for (row, sample), completion in zip(places, completions, strict=True)
        ]
        if trajectories:
            self._grade(trajectories, prompts, [completion.ids for completion in completions])
        return [trajectory for share in self.ranks.gather(trajectories) for trajectory in share]

    def _grade(self, trajectories: list[Trajectory], batch: Sequence[Prompt], ids: list[list[int]]) -> None:
        def log_extra(column: str, values: Sequence[Any]) -> None:
            for trajectory, value in zip(trajectories, values, strict=True):
                trajectory.extras[column] = value

        prompts = [batch[trajectory.row] for trajectory in trajectories]
        # Named from the whole batch, so that a grader sees the same keywords on every rank.
        names = dict.fromkeys(name for prompt in batch for name in prompt.columns)
        keywords = {name: [prompt.columns.get(name) for prompt in prompts] for name in names} | {
            "prompts": [prompt.content for prompt in prompts],
            "completions": [
                each.text
                if isinstance(prompt.content, str)
                else [{"role": "assistant", "content": each.text}]
                for prompt, each in zip(prompts, trajectories, strict=True)
            ],
            "completion_ids": ids,
            "trainer_state": self.state,
            "log_metric": self.log_metric,
            "log_extra": log_extra,
        }
        scores = self.graders.scores(keywords)
        for trajectory, row, reward in zip(trajectories, scores, self.graders.rewards(scores), strict=True):
            trajectory.scores = dict(zip(self.graders.members, row.tolist(), strict=True))
            trajectory.reward = float(reward)
