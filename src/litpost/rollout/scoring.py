"""Playing many rows for their figures, and not to train."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from litpost.data import Prompt
from litpost.rollout.agents import Agent
from litpost.rollout.player import Occasion, Player, RolloutError
from litpost.rollout.statistics import per_sample
from litpost.rollout.trajectory import Trajectory
from litpost.seeding import Purpose, derive_seed


@dataclass(frozen=True)
class Evaluation:
    """Means under the names that validation logs, and every episode. Its `row` counts from the first row."""

    metrics: dict[str, float]
    trajectories: list[Trajectory]

    def require_some_success(self) -> None:
        if all(each.error for each in self.trajectories):
            raise RolloutError(f"Every sample failed. {self.trajectories[0].error}")


@dataclass(frozen=True)
class Scoring:
    """`samples` episodes for each row, about `batch_size` at a time."""

    samples: int
    batch_size: int
    pass_reward: float
    occasion: Occasion = Occasion(())  # noqa: RUF009

    def of(
        self,
        player: Player,
        agent: Agent,
        prompts: Sequence[Prompt],
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Evaluation:
        size, trajectories = max(self.batch_size // self.samples, 1), []
        logged: list[tuple[str, float]] = []
        occasion = replace(
            self.occasion,
            seed=derive_seed(Purpose.VALIDATION, 0),
            log_metric=lambda name, value: logged.append((name, float(value))),
        )
        for start in range(0, len(prompts), size):
            played = player.play(
                agent, prompts[start : start + size], self.samples, replace(occasion, first_row=start)
            )
            trajectories += [replace(each, row=start + each.row) for each in played]
            on_progress(min(start + size, len(prompts)), len(prompts))
        values = defaultdict(
            list, per_sample(trajectories, bool(player.environments)) | self._passes(trajectories)
        )
        for name, value in (pair for share in self.occasion.ranks.gather(logged) for pair in share):
            values[f"graders/{name}"].append(value)
        metrics = {name: fmean(each) if each else math.nan for name, each in sorted(values.items())}
        return Evaluation({"episodes": len(trajectories), **metrics}, trajectories)

    def _passes(self, trajectories: list[Trajectory]) -> dict[str, list[float]]:
        """For each k, pass@k of each row that has at least k samples with a reward."""
        rows = defaultdict(list)
        for each in trajectories:
            if not math.isnan(each.reward):
                rows[each.row].append(bool(each.metrics.get("success", each.reward >= self.pass_reward)))
        sizes = (
            {self.samples, *(2**power for power in range(self.samples.bit_length()))}
            if self.samples > 1
            else ()
        )
        return {
            f"pass_at_{k}": [pass_at(k, len(row), sum(row)) for row in rows.values() if len(row) >= k]
            for k in sizes
        }


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that some of k samples pass, estimated without bias as in arXiv:2107.03374."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
