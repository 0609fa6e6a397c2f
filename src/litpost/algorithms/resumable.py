"""What a module puts into any checkpoint, and what it checks before it loads one."""

from functools import cached_property
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from litpost.algorithms.actor import ActorModule
from litpost.algorithms.trainer_settings import data_of, max_grad_norm
from litpost.checkpoints.blueprint import blueprint, frozen_digest
from litpost.checkpoints.position import rewind_to_boundary
from litpost.checkpoints.record import Record
from litpost.checkpoints.settings import Settings, config_settings, described, differences, digest
from litpost.errors import require
from litpost.models.digests import weights_digest
from litpost.models.lora import adapter_of
from litpost.seeding import run_seed

_LORA_OPTIONS = ("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
# A new adapter's random half, which a checkpoint replaces and which changes nothing until then.
_RANDOM_STARTS = (".lora_A.", ".lora_embedding_B.")


class ResumableModule(ActorModule):
    """Frozen weights are left out of checkpoints, so they and all else that shapes the run are compared.

    Attributes:
        is_mid_run: Its weights are those of a fit that did not reach its end.
    """

    is_mid_run = False
    _earlier_starts: tuple[Settings, ...] = ()

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._note_models()
        vars(self).pop("_blueprint", None)
        self._resumed: Settings = {}
        if stage == "fit":
            start = {
                f"the {role}'s starting weights": digest(_start_digest(child, trained_only=True))
                for role, child in self.named_children()
            }
            self._earlier_starts += (start,)
            self.settings = self._current_settings() | start
        own = self._models | (start if stage == "fit" else {})
        require(
            not self.runners.shards or all(each == own for each in self.ranks.gather(own)),
            "The ranks start from different weights. Call seed_everything before you build a random model.",
        )

    def note_optimizer(self, optimizer: Optimizer | None) -> None:
        """A factory shows its settings only in what it builds, before saved state is loaded into that."""
        self.settings["optimizer"] = type(optimizer).__name__ if optimizer else "the default AdamW"
        for name, value in getattr(optimizer, "defaults", {}).items():
            if name not in ("lr", "foreach", "fused"):
                self.settings |= described(f"optimizer.{name}", value)
        _require_same(self._resumed, self.settings)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        weights = dict(self.named_parameters(remove_duplicate=False))
        for name in self._frozen_names:
            if not weights[name].requires_grad:
                checkpoint["state_dict"].pop(name, None)
        Record(self._models, self.settings, self._blueprint).store(checkpoint)
        if self.global_step:
            steps_per_epoch = int(self.trainer.num_training_batches)
            rewind_to_boundary(checkpoint["loops"]["fit_loop"], self.global_step, steps_per_epoch)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = Record.of(checkpoint)
        if self._trainer is None:
            self._note_models()
            self._resumed = {}
        elif self.trainer.state.fn == "fit":
            self._resumed = record.settings
            # This very module may have begun that run, and have other weights by now.
            began_it = (each for each in self._earlier_starts if not differences(record.settings, each))
            self.settings |= next(began_it, {})
            if self.trainer.strategy.root_device.type == "cpu":  # Or the state would live in the mapped file.
                states = checkpoint.get("optimizer_states", [])
                states[:] = apply_to_collection(states, Tensor, torch.clone)
        _require_same(record.models | self._resumed, self._models | self.settings)
        own = self.state_dict()
        checkpoint["state_dict"] = {name: own[name] for name in self._frozen_names} | checkpoint["state_dict"]

    def _note_models(self) -> None:
        """What a checkpoint's weights mean nothing without."""
        weights = self.named_parameters(remove_duplicate=False)
        self._frozen_names = [name for name, weight in weights if not weight.requires_grad]
        self._frozen_digests = {role: frozen_digest(child) for role, child in self.named_children()}
        self._models: Settings = {
            "algorithm": type(self).__name__,
            "lora": "on" if self.has_adapter else "off",
        }
        for name in _LORA_OPTIONS if self.has_adapter else ():
            self._models |= described(f"lora.{name}", getattr(adapter_of(self.actor)[1], name))
        for role, frozen in self._frozen_digests.items():
            self._models[f"the {role}'s frozen weights"] = digest(frozen)
        self._models["the reference's weights"] = self._reference_digest
        for role, model in (*self.named_children(), *self._frozen.items()):
            if isinstance(model, PreTrainedModel):
                self._models |= config_settings(f"the {role}'s config", model.config.to_dict())

    @cached_property
    def _reference_digest(self) -> str:
        return digest(self.reference and _start_digest(self.reference, trained_only=False))

    @cached_property
    def _blueprint(self) -> dict[str, Any]:
        found = blueprint(self.actor, self.tokenizer, self.stop_ids, self.base, self._frozen_digests["actor"])
        return found | {
            "revision": self.revision,
            "has_remote_code": bool(getattr(self.actor, "_auto_class", None)),
        }

    def _current_settings(self) -> Settings:
        trainer, data, tokenizer = self.trainer, data_of(self.trainer), self.tokenizer
        settings = {"seed": run_seed(), "precision": trainer.precision, **self._options}
        for name, given in self._options.items():
            if name in vars(self) and not isinstance(given, str | list):  # As the constructor resolved it.
                settings |= described(name, vars(self)[name], is_private=True)
        settings["gradient_clip_val"] = float(max_grad_norm(trainer))
        settings["gradient_clip_algorithm"] = (
            "value" if trainer.gradient_clip_algorithm == "value" else "norm"
        )
        settings["limit_train_batches"] = str(trainer.limit_train_batches)  # 1 is not 1.0.
        for name, value in data.settings().items():
            settings |= described(f"data.{name}", value)
        for split in dict.fromkeys(("train", "validation", *data.digests)):
            settings[f"data.{split}"] = digest(data.digests.get(split))
        ends = [tokenizer.bos_token, tokenizer.eos_token]
        settings["the tokenizer"] = digest([sorted(tokenizer.get_vocab().items()), ends])
        settings["the chat template"] = digest(tokenizer.chat_template)
        settings["the stop ids"] = digest(sorted(self.stop_ids))
        return {name: value for name, value in settings.items() if not name.endswith(".micro_batch_tokens")}


def _start_digest(model: nn.Module, trained_only: bool) -> str:
    return weights_digest(
        (name, weight)
        for name, weight in model.named_parameters()
        if (weight.requires_grad or not trained_only) and not any(part in name for part in _RANDOM_STARTS)
    )


def _require_same(saved: Settings, current: Settings) -> None:
    lines = differences(saved, current)
    if saved.get("algorithm") != current.get("algorithm"):
        lines = lines[:1]  # All else follows from it.
    require(
        not lines,
        "The checkpoint belongs to a run with other settings:\n"
        + "".join(f"  {line}\n" for line in lines)
        + "Restore them to continue that run, or choose another trainer.default_root_dir to start a new one.",
    )
