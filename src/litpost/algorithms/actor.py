"""The part of every algorithm that holds the model: loading it, running it, sampling from it, saving it."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, ClassVar

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from transformers import PreTrainedModel

from litpost.algorithms.trainer_settings import check_trainer, compute_type, data_of
from litpost.data import ChatFormat, Planner
from litpost.data.rows import Content
from litpost.distributed import Ranks
from litpost.errors import require, require_count
from litpost.hardware import default_micro_batch_tokens, keep_freed_memory
from litpost.models import (
    Backbone,
    LanguageModel,
    Runners,
    context_length,
    export_adapter,
    export_model,
    load_tokenizer,
    vocabulary_size,
)
from litpost.models.loading import ModelSource, TokenizerSource
from litpost.models.lora import adapted_layers, adapter_of
from litpost.models.roles import LoraSettings, load_reference, load_trainable
from litpost.models.runners import BackboneT
from litpost.models.working_copy import narrow_frozen_weights
from litpost.sampling import Sampler, SamplingRules, declared_stop_ids, sampler_for
from litpost.sampling.replies import replies


class ActorModule(LightningModule):
    """Holds the actor, and the frozen reference if the algorithm has one.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        tokenizer: A name, a folder or a loaded tokenizer. Needed with a loaded actor.
        lora: Train an adapter: true, the arguments of peft's `LoraConfig`, or an adapter to continue.
        micro_batch_tokens: The most tokens in one forward pass. It changes memory and speed, never
            the result. Defaults to 1024 on a CPU and 4096 elsewhere.
        activation_checkpointing: Save memory by recomputing each layer in the backward pass.
        dropout: Train with the dropout in the model's config. Takes the slower padded route.
        tune_allocator: In a fit on a CPU, have the C allocator keep freed memory for reuse.
    """

    trains_classifier: ClassVar[bool] = False
    takes_ratios: ClassVar[bool] = False

    def __init__(
        self,
        actor: ModelSource,
        tokenizer: TokenizerSource | None = None,
        lora: LoraSettings | None = None,
        micro_batch_tokens: int | None = None,
        activation_checkpointing: bool = False,
        dropout: bool = False,
        tune_allocator: bool = True,
    ) -> None:
        super().__init__()
        require(
            not (dropout and self.takes_ratios),
            f"dropout cannot apply to {type(self).__name__}: it would distort the ratios.",
        )
        if micro_batch_tokens is not None:
            require_count("micro_batch_tokens", micro_batch_tokens)
        self.actor = load_trainable(
            actor, "backbone" if self.trains_classifier else "actor", lora, self.trains_classifier
        )
        self.has_adapter = bool(adapted_layers(self.actor))
        if self.has_adapter and adapter_of(self.actor)[1].lora_dropout and not dropout:
            rank_zero_warn(
                "lora_dropout is off, like all dropout, unless SFT or RewardModeling has dropout: true."
            )
        self.tokenizer = load_tokenizer(tokenizer, actor)
        # Not submodules: checkpoints, DDP and callbacks that average weights must all leave them alone.
        self._frozen: dict[str, PreTrainedModel] = {}
        self.micro_batch_tokens = micro_batch_tokens
        self.activation_checkpointing = activation_checkpointing or any(
            getattr(module, "gradient_checkpointing", False) for module in self.actor.modules()
        )
        self.dropout = dropout
        self.tune_allocator = tune_allocator
        self.chat = ChatFormat(self.tokenizer, vocabulary_size=vocabulary_size(self.actor))
        self.runners = Runners()
        self.is_own_reference = self._runs_reference = False

    def keep_reference(self, source: ModelSource | None = None) -> None:
        """Freeze a reference: `source`, or the actor as it is now, before any checkpoint is restored."""
        self._frozen["reference"] = load_reference(source, self.actor, self.tokenizer)
        self.is_own_reference, self._runs_reference = source is None, True

    def release_reference(self) -> None:
        """Frees the device of the reference for the rest of this run. An adapter's costs nothing there."""
        if self.reference is not None and not self._shares_weights(self.reference):
            self.runners.clear()
            self.reference.cpu()
            self._runs_reference = False

    def _shares_weights(self, model: PreTrainedModel) -> bool:
        return not set(model.parameters()).isdisjoint(self.parameters())

    @property
    def reference(self) -> PreTrainedModel | None:
        return self._frozen.get("reference")

    @property
    def policy(self) -> LanguageModel:
        """The actor, as something that runs packs."""
        require(
            not self.trains_classifier, f"{type(self).__name__} holds a classifier, which writes no text."
        )
        return self.runner(self.actor, LanguageModel)

    @property
    def reference_policy(self) -> LanguageModel:
        """The reference, with the same arithmetic as the actor."""
        return self.runner(self._frozen["reference"], LanguageModel)

    def runner(self, model: PreTrainedModel, kind: type[BackboneT]) -> BackboneT:
        """`model` as something that runs packs, on the actor's device and in the trainer's precision."""
        options = {"activation_checkpointing": self.activation_checkpointing, "dropout": self.dropout}
        return self.runners.of(model, kind, self.actor.device, **{} if model is self.reference else options)

    def backbones(self) -> list[Backbone]:
        """Everything that a pack goes through."""
        return [self.policy, self.reference_policy] if self._runs_reference else [self.policy]

    @property
    def ranks(self) -> Ranks:
        return Ranks() if self._trainer is None else Ranks(self.trainer.global_rank, self.trainer.world_size)

    @property
    def planner(self) -> Planner:
        is_packed = all(backbone.packed for backbone in self.backbones())
        return Planner(self.ranks, self.pack_tokens, is_packed, self.actor.device)

    @property
    def pack_tokens(self) -> int:
        return self.micro_batch_tokens or default_micro_batch_tokens(self.actor.device)

    @property
    def sampler(self) -> Sampler:
        return sampler_for(self.policy, self.tokenizer, self.pack_tokens)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return () if self.trains_classifier else declared_stop_ids(self.actor, self.chat)

    def max_row_length(self) -> int | None:
        models = [each for each in (*self.children(), self.reference) if isinstance(each, PreTrainedModel)]
        return min(filter(None, map(context_length, models)), default=None)

    def generate(
        self,
        prompts: Sequence[Content],
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[str]:
        """The actor's reply to each prompt, greedy by default. It needs no trainer and no other rank."""
        self.runners.weights_changed()
        rules = self.generation_rules(max_new_tokens, temperature)
        return replies(self.sampler, self.chat, prompts, rules, seed, context_length(self.actor))

    def generation_rules(self, max_new_tokens: int, temperature: float) -> SamplingRules:
        return SamplingRules(max_new_tokens, temperature, stop_ids=self.stop_ids)

    def export(self, folder: str | PathLike, merge: bool = True) -> None:
        """Write the actor and its tokenizer for plain Transformers. The first rank writes; others wait.

        Without `merge`, only the adapter is written, for peft.
        """
        require(
            merge or self.has_adapter, "There is no adapter to export: this module trains the full weights."
        )
        if self.ranks.index == 0 and merge:
            export_model(self.actor, self.tokenizer, self.stop_ids, folder)
        elif self.ranks.index == 0:
            export_adapter(self.actor, self.tokenizer, folder)
        self.ranks.wait_for_first(f"export {folder}")

    def setup(self, stage: str) -> None:
        check_trainer(self.trainer)
        self.chat = data_of(self.trainer).chat_format(self.chat)
        self.runners = Runners(compute_type(self.trainer))
        self._runs_reference = self.reference is not None
        for model in self.children():
            model.float()  # Whatever an earlier run left. Lightning converts after this for `bf16-true`.
            if self.has_adapter and isinstance(model, PreTrainedModel):
                narrow_frozen_weights(model, self.runners.dtype)
        if stage == "fit" and self.tune_allocator and self.trainer.strategy.root_device.type == "cpu":
            keep_freed_memory()

    def teardown(self, stage: str) -> None:
        self.runners = Runners()
        for model in self._frozen.values():
            model.cpu()
        if self.has_adapter:
            for child in self.children():
                child.float()

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Converts weights but not buffers: under `bf16-true`, rounded RoPE frequencies change the model."""
        buffers = [(module, dict(module._buffers)) for module in self.modules()]
        super().to(*args, **kwargs)
        for module, originals in buffers:
            for name, original in originals.items():
                if original is not None:
                    setattr(module, name, original.to(getattr(module, name).device))
        return self
