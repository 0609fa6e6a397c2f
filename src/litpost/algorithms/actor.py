"""The part of every algorithm that holds the model: loading it, running it, sampling from it, saving it."""

from collections.abc import Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from transformers import PreTrainedModel

from litpost.algorithms.trainer_settings import check_trainer, compute_type, data_of, ranks_of
from litpost.checkpoints.settings import Settings, constructor_arguments, described, readable
from litpost.cluster.failures import FailTogether
from litpost.cluster.strategies import ShardedStrategy
from litpost.data import ChatData, ChatFormat, Planner
from litpost.data.rows import Content
from litpost.distributed import Ranks
from litpost.errors import require, require_count
from litpost.hardware import default_micro_batch_tokens, keep_freed_memory
from litpost.models import (
    Backbone,
    LanguageModel,
    Runners,
    context_length,
    load_tokenizer,
    vocabulary_size,
)
from litpost.models.card import Provenance
from litpost.models.export import export
from litpost.models.loading import ModelSource, TokenizerSource, hub_options, lasting_name, rope_switch
from litpost.models.lora import adapted_layers, adapter_of
from litpost.models.reactive import ReactiveModel
from litpost.models.roles import LoraSettings, load_reference, load_trainable
from litpost.models.runners import BackboneT
from litpost.models.sharding import Shards
from litpost.models.vocabulary import customised
from litpost.models.working_copy import narrow_frozen_weights
from litpost.rollout import ModelAgent
from litpost.sampling import Sampler, SamplingRules, declared_stop_ids, sampler_for
from litpost.sampling.replies import replies


class ActorModule(LightningModule):
    """Holds the actor, and the frozen reference if the algorithm has one.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        tokenizer: A name, a folder or a loaded tokenizer. Needed with a loaded actor.
        lora: Train an adapter: true, the arguments of peft's `LoraConfig`, or an adapter to continue.
        micro_batch_tokens: The most tokens in one forward pass. It changes memory and speed, never
            the result. Defaults to 2048 on a CPU and 4096 elsewhere.
        activation_checkpointing: Save memory by recomputing each layer in the backward pass.
        compile_layers: Fuse the layers' and the head's small operations with `torch.compile`.
        dropout: Train with the dropout in the model's config. Takes the slower padded route.
        tune_allocator: In a fit on a CPU, have the C allocator keep freed memory for reuse.
        revision: The actor's branch, tag or commit on the Hub.
        trust_remote_code: Let the repositories of this module's models run their own code.
        chat_template: In place of the tokenizer's: `chatml`, `plain`, a file or a Jinja template.
        added_tokens: New tokens, for which the embeddings grow.
    """

    trains_classifier: ClassVar[bool] = False
    is_reactive: ClassVar[bool] = False
    takes_ratios: ClassVar[bool] = False
    # A resume compares these by what they load or build, or lets them change.
    uncompared_options: ClassVar[frozenset[str]] = frozenset(
        {"actor", "backbone", "tokenizer", "lora", "reference", "critic", "optimizer"}
        | {"micro_batch_tokens", "activation_checkpointing", "tune_allocator", "sampler_cache_gb"}
        | {"compile_layers", "reference_cache", "skip_nonfinite_gradients"}
        | {"revision", "trust_remote_code", "chat_template", "added_tokens"}
    )

    def __init__(
        self,
        actor: ModelSource,
        tokenizer: TokenizerSource | None = None,
        lora: LoraSettings | None = None,
        micro_batch_tokens: int | None = None,
        activation_checkpointing: bool = False,
        compile_layers: bool = False,
        dropout: bool = False,
        tune_allocator: bool = True,
        revision: str | None = None,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        added_tokens: list[str] | None = None,
    ) -> None:
        super().__init__()
        require(
            not (dropout and self.takes_ratios),
            f"dropout cannot apply to {type(self).__name__}: it would distort the ratios.",
        )
        if micro_batch_tokens is not None:
            require_count("micro_batch_tokens", micro_batch_tokens)
        require(not (lora and self.is_reactive), "lora cannot apply to a reactive model.")
        require(not (compile_layers and dropout), "compile_layers cannot apply with dropout.")
        require(not (compile_layers and self.is_reactive), "compile_layers cannot apply to a reactive model.")
        is_remote = isinstance(actor, str) and not Path(actor).expanduser().exists()
        require(revision is None or is_remote, "revision cannot apply: the actor is not a name on the Hub.")
        self.revision, self.trust_remote_code = revision, trust_remote_code
        with hub_options(trust_remote_code, actor, revision):
            role = "backbone" if self.trains_classifier else "actor"
            self.actor = load_trainable(actor, role, lora, self.trains_classifier)
            self.tokenizer = customised(
                load_tokenizer(tokenizer, actor), self.actor, chat_template, added_tokens
            )
        require(
            isinstance(self.actor, ReactiveModel) or not self.is_reactive,
            f"{type(self).__name__} trains a reactive model, not a {type(self.actor).__name__}. "
            "Make one with python -m litpost.models.reactive.",
        )
        self.has_adapter = bool(adapted_layers(self.actor))
        if self.has_adapter and adapter_of(self.actor)[1].lora_dropout and not dropout:
            rank_zero_warn(
                "lora_dropout is off, like all dropout, unless SFT or RewardModeling has dropout: true."
            )
        # Not submodules: checkpoints, DDP and callbacks that average weights must all leave them alone.
        self._frozen: dict[str, PreTrainedModel] = {}
        self.micro_batch_tokens = micro_batch_tokens
        self.activation_checkpointing = activation_checkpointing or any(
            getattr(module, "gradient_checkpointing", False) for module in self.actor.modules()
        )
        self.compile_layers = compile_layers
        self.dropout = dropout
        self.tune_allocator = tune_allocator
        self.chat = ChatFormat(self.tokenizer, vocabulary_size=vocabulary_size(self.actor))
        self.runners = Runners()
        self.cache_bytes: int | None = None
        self.is_own_reference = self._runs_reference = False
        self.base = lasting_name(self.actor)
        self.settings: Settings = {}
        self._options: Settings = {}
        for name, value in constructor_arguments(self).items():
            if name not in self.uncompared_options:
                self._options |= described(name, value, not type(self).__module__.startswith("litpost"))

    def keep_reference(self, source: ModelSource | None = None) -> None:
        """Freeze a reference: `source`, or the actor as it is now, before any checkpoint is restored."""
        with hub_options(self.trust_remote_code):
            self._frozen["reference"] = load_reference(source, self.actor, self.tokenizer)
        self.is_own_reference, self._runs_reference = source is None, True

    def release_reference(self) -> None:
        """Frees the device of the reference for the rest of this run. An adapter's costs nothing there."""
        if (
            self.reference is not None
            and not self.runners.shards
            and not self._shares_weights(self.reference)
        ):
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
        options = {"compile_layers": self.compile_layers} | ({} if model is self.reference else options)
        return self.runners.of(model, kind, self.actor.device, **options)

    def backbones(self) -> list[Backbone]:
        """Everything that a pack goes through."""
        return [self.policy, self.reference_policy] if self._runs_reference else [self.policy]

    @property
    def ranks(self) -> Ranks:
        return Ranks() if self._trainer is None else ranks_of(self.trainer)

    @property
    def planner(self) -> Planner:
        is_packed = all(backbone.packed for backbone in self.backbones())
        return Planner(self.ranks, self.pack_tokens, is_packed, self.actor.device, bool(self.runners.shards))

    @property
    def pack_tokens(self) -> int:
        return self.micro_batch_tokens or default_micro_batch_tokens(self.actor.device)

    @property
    def sampler(self) -> Sampler:
        """With sharded weights, all ranks must ask for it together."""
        model = self.runners.for_sampling(self.policy)
        return sampler_for(model, self.tokenizer, self.pack_tokens, self.cache_bytes)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return () if self.trains_classifier else declared_stop_ids(self.actor, self.chat)

    @property
    def context_length(self) -> int | None:
        return min(filter(None, map(context_length, self._all_models())), default=None)

    def _all_models(self) -> list[PreTrainedModel]:
        return [each for each in (*self.children(), self.reference) if isinstance(each, PreTrainedModel)]

    @property
    def conversation_limit(self) -> int | None:
        """A reactive model's context holds one interaction, and it takes any number."""
        return None if self.is_reactive else self.context_length

    def check_data(self, data: ChatData) -> None:
        """Refuses settings of the data that cannot apply to this algorithm."""

    def max_row_length(self) -> int | None:
        """Rows past a switch of RoPE take a call of their own, which sharded ranks would not all make."""
        if self._trainer is not None and isinstance(self.trainer.strategy, ShardedStrategy):
            return self.context_length
        lengths = (
            each.config.get_text_config().max_position_embeddings
            if rope_switch(each)
            else context_length(each)
            for each in self._all_models()
        )
        return min(filter(None, lengths), default=None)

    def generate(
        self,
        prompts: Sequence[Content],
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[str]:
        """The actor's reply to each prompt, greedy by default. Only a sharded run needs the other ranks."""
        self.runners.weights_changed()
        rules = self.generation_rules(max_new_tokens, temperature)
        return replies(
            self.sampler,
            self.chat,
            prompts,
            rules,
            seed,
            self.conversation_limit,
        )

    def generation_rules(self, max_new_tokens: int | None, temperature: float) -> SamplingRules:
        limit = 256 if max_new_tokens is None else max_new_tokens
        return SamplingRules(limit, temperature, stop_ids=self.stop_ids)

    def agent(self, rules: SamplingRules) -> ModelAgent:
        """The actor as it is now, to play episodes. With sharded weights, all ranks must ask together."""
        return ModelAgent(self.sampler, self.chat, rules, self.conversation_limit)

    def export(self, folder: str | PathLike, merge: bool = True) -> list[str]:
        """Write the actor for plain Transformers or, without `merge`, its adapter for peft.

        The first rank writes, and gets the names of the files. Any other that calls this waits for it.
        During a sharded run, all must.
        """
        require(
            merge or self.has_adapter, "There is no adapter to export: this module trains the full weights."
        )
        provenance = Provenance(type(self).__name__, self.global_step, self.base, readable(self.settings))
        files = []
        with self.runners.shards.unsharded() if self.runners.shards else nullcontext():
            if self.ranks.index == 0:
                files = export(self.actor, self.tokenizer, self.stop_ids, provenance, folder, merge)
        self.ranks.wait_for_first(f"export {folder}")
        return files

    def configure_callbacks(self) -> list[Callback]:
        """Lightning's one hook before it sets the strategy up."""
        ShardedStrategy.adopt(self.trainer.strategy)
        is_watched = any(isinstance(each, FailTogether) for each in self.trainer.callbacks)  # type: ignore[attr-defined]
        is_alone = getattr(self.trainer.strategy, "num_processes", 1) * self.trainer.num_nodes == 1
        return [] if is_watched or is_alone else [FailTogether()]

    def setup(self, stage: str) -> None:
        check_trainer(self.trainer)
        self.check_data(data_of(self.trainer))
        self._end_run()  # Lightning has no teardown after an exception.
        device, dtype = self.trainer.strategy.root_device, compute_type(self.trainer)
        is_sharded = isinstance(self.trainer.strategy, ShardedStrategy)
        self.chat = data_of(self.trainer).chat_format(self.chat)
        self.runners = Runners(dtype, Shards(device, dtype) if is_sharded else None)
        self._runs_reference = self.reference is not None
        for model in self.children():
            model.float()  # Whatever an earlier run left. Lightning converts after this for `bf16-true`.
            if self.has_adapter and isinstance(model, PreTrainedModel):
                narrow_frozen_weights(model, dtype)
        if stage == "fit" and self.tune_allocator and device.type == "cpu":
            keep_freed_memory()

    def configure_model(self) -> None:
        if self.runners.shards:
            self.backbones()  # Each is sharded as it is built.
            self.runners.shards.replicate_rest(self)

    def teardown(self, stage: str) -> None:
        self._end_run()
        for model in self._frozen.values():
            model.cpu()
        if self.has_adapter:
            for child in self.children():
                child.float()

    def _end_run(self) -> None:
        if self.runners.shards:
            self.runners.shards.unshard()
            self.ranks.leave_together()
            self.cpu()
        self.runners = Runners()

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Converts weights but not buffers: under `bf16-true`, rounded RoPE frequencies change the model."""
        buffers = [(module, dict(module._buffers)) for module in self.modules()]
        super().to(*args, **kwargs)
        for module, originals in buffers:
            for name, original in originals.items():
                if original is not None:
                    setattr(module, name, original.to(getattr(module, name).device))
        return self
