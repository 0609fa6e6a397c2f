"""What litpost changes in Lightning's strategies."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.overrides.distributed import prepare_for_backward
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from litpost.checkpoints.files import read_checkpoint, remove_checkpoint, with_each, write_checkpoint
from litpost.checkpoints.pieces import placed_like
from litpost.distributed import Ranks
from litpost.errors import require


class ShardedStrategy(ModelParallelStrategy):
    """`ModelParallelStrategy` over all ranks, with checkpoints that every other strategy reads, and back.

    Lightning's own are not written atomically, need pickle, and cannot lack a weight or its optimizer state.
    """

    @classmethod
    def adopt(cls, strategy: Strategy) -> None:
        """Turns a stock `ModelParallelStrategy` into this one. It must not have been set up yet."""
        if type(strategy) is ModelParallelStrategy:
            strategy.__class__ = cls

    def setup_environment(self) -> None:
        require(
            self._tensor_parallel_size in ("auto", 1),
            "tensor_parallel_size cannot apply: litpost shards over all ranks. Leave it out.",
        )
        self._tensor_parallel_size = 1
        if self._data_parallel_size == "auto":
            self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return Strategy.lightning_module_state_dict(self)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return Strategy.optimizer_state(self, optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: _PATH, storage_options: Any = None
    ) -> None:
        ranks, path = Ranks(self.global_rank, self.world_size), self.broadcast(filepath)

        def gather(tensor: DTensor) -> torch.Tensor | None:
            whole = tensor.full_tensor()
            return whole.cpu() if self.is_global_zero else None

        if self._save_distributed_checkpoint:
            write_checkpoint(checkpoint, path, ranks)
        else:
            checkpoint = with_each(checkpoint, DTensor, gather)
            ranks.on_first(lambda: write_checkpoint(checkpoint, path))

    def remove_checkpoint(self, filepath: _PATH) -> None:
        if self.is_global_zero:
            remove_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: _PATH, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        own = self.lightning_module.state_dict()
        for name, stored in checkpoint["state_dict"].items():
            own[name].copy_(placed_like(own[name], stored))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            state = {
                index: {name: placed_like(weights[index], value) for name, value in values.items()}
                for index, values in stored["state"].items()
            }
            optimizer.load_state_dict(stored | {"state": state})


def settle_buckets(model: Any) -> None:
    """Has DDP choose its buckets now, by one backward pass of zeros in a fixed order.

    It would choose them after a process's first update. Among three ranks or more, buckets decide the order
    of each sum, so a resumed run would round differently from an unbroken one.
    """
    if (
        isinstance(model, DistributedDataParallel)
        and model.process_group.size() > 2
        and not model.static_graph
    ):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        zero = torch.stack([weight.flatten()[:0].sum() for weight in weights]).sum()
        prepare_for_backward(model, zero)
        zero.backward()
        model.zero_grad()
