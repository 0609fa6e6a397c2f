"""The part of every algorithm that holds the model: loading it, running it, sampling from it, saving it."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import torch
from lightning.pytorch import LightningModule
from transformers import PreTrainedModel

from litpost.algorithms.trainer_settings import check_trainer, compute_type, data_of
from litpost.data import ChatFormat, Planner, Prompt
from litpost.data.chat import Message
from litpost.distributed import Ranks
from litpost.errors import require, require_count
from litpost.hardware import default_micro_batch_tokens, keep_freed_memory
from litpost.models import (
    LanguageModel,
    context_length,
    export_model,
    frozen_copy,
    load_model,
    load_tokenizer,
    vocabulary_size,
)
from litpost.models.loading import ModelSource, TokenizerSource
from litpost.sampling import Request, Sampler, SamplingRules, declared_stop_ids, sampler_for
from litpost.sampling.stops import completion_text
from litpost.seeding import Purpose, derive_seed


class ActorModule(LightningModule):
    """Holds the actor, and the frozen reference if the algorithm has one.

    Args:
        actor: The model to train: a Hub name, a folder, or a loaded Transformers model.
        tokenizer: A name, a folder or a loaded tokenizer. Needed with a loaded actor.
        micro_batch_tokens: The most tokens in one forward pass. It changes memory and speed, never
            the result. Defaults to 1024 on a CPU and 4096 elsewhere.
        activation_checkpointing: Save memory by recomputing each layer in the backward pass.
        dropout: Train with the dropout in the model's config. Takes the slower padded route.
        tune_allocator: In a fit on a CPU, have the C allocator keep freed memory for reuse.
    """

    def __init__(
        self,
        actor: ModelSource,
        tokenizer: TokenizerSource | None = None,
        micro_batch_tokens: int | None = None,
        activation_checkpointing: bool = False,
        dropout: bool = False,
        tune_allocator: bool = True,
    ) -> None:
        super().__init__()
        if micro_batch_tokens is not None:
            require_count("micro_batch_tokens", micro_batch_tokens)
        self.actor = load_model(actor, "actor")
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
        self._compute_type = torch.float32
        self._runners: dict[str, LanguageModel] = {}

    def keep_reference(self, source: ModelSource | None = None) -> None:
        """Freeze a reference: `source`, or the actor as it is now, before any checkpoint is restored."""
        model = self.actor if source is None else load_model(source, "reference")
        same_size = vocabulary_size(model) == vocabulary_size(self.actor)
        require(same_size, "The reference and the actor have vocabularies of different sizes.")
        self._frozen["reference"] = frozen_copy(model)

    @property
    def reference(self) -> PreTrainedModel | None:
        return self._frozen.get("reference")

    @property
    def policy(self) -> LanguageModel:
        """The actor, as something that runs packs."""
        return self._runner(
            "actor", activation_checkpointing=self.activation_checkpointing, dropout=self.dropout
        )

    @property
    def reference_policy(self) -> LanguageModel:
        """The reference, with the same arithmetic as the actor."""
        return self._runner("reference")

    @property
    def ranks(self) -> Ranks:
        return Ranks() if self._trainer is None else Ranks(self.trainer.global_rank, self.trainer.world_size)

    @property
    def planner(self) -> Planner:
        runners = [self.policy] if self.reference is None else [self.policy, self.reference_policy]
        return Planner(
            self.ranks, self.pack_tokens, all(runner.packed for runner in runners), self.actor.device
        )

    @property
    def pack_tokens(self) -> int:
        return self.micro_batch_tokens or default_micro_batch_tokens(self.actor.device)

    @property
    def sampler(self) -> Sampler:
        return sampler_for(self.policy, self.tokenizer, self.pack_tokens)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return declared_stop_ids(self.actor, self.chat)

    def max_row_length(self) -> int | None:
        models = [self.actor] if self.reference is None else [self.actor, self.reference]
        return min(filter(None, map(context_length, models)), default=None)

    def generate(
        self,
        prompts: Sequence[str | list[Message]],
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[str]:
        """The actor's reply to each prompt, greedy by default. It needs no trainer and no other rank."""
        is_one_prompt = isinstance(prompts, str) or any(isinstance(each, dict) for each in prompts)
        require(not is_one_prompt, "generate takes a list of prompts. Put a single one in a list.")
        rules = self.generation_rules(max_new_tokens, temperature)
        requests = [
            Request(
                Prompt.from_row({"prompt": prompt}, self.chat).ids, derive_seed(Purpose.GENERATION, seed, row)
            )
            for row, prompt in enumerate(prompts)
        ]
        longest = max((len(request.prompt) for request in requests), default=0) + max_new_tokens
        limit = context_length(self.actor) or longest
        require(
            longest <= limit, f"A prompt and max_new_tokens make {longest} tokens; the model takes {limit}."
        )
        self.policy.weights_changed()
        return [
            completion_text(each.ids, rules, self.tokenizer) for each in self.sampler.sample(requests, rules)
        ]

    def generation_rules(self, max_new_tokens: int, temperature: float) -> SamplingRules:
        return SamplingRules(max_new_tokens, temperature, stop_ids=self.stop_ids)

    def export(self, folder: str | PathLike) -> None:
        """Write the actor and its tokenizer for plain Transformers. Only the first rank writes."""
        if self.ranks.index == 0:
            export_model(self.actor, self.tokenizer, self.stop_ids, folder)

    def _runner(self, name: str, **options: bool) -> LanguageModel:
        source = getattr(self, name)
        if source.device != self.actor.device:
            source.to(self.actor.device)
        if name not in self._runners or not self._runners[name].runs(source):
            self._runners[name] = LanguageModel(source, self._compute_type, **options)
        return self._runners[name]

    def setup(self, stage: str) -> None:
        check_trainer(self.trainer)
        self.chat = data_of(self.trainer).chat_format(self.chat)
        self._compute_type = compute_type(self.trainer)
        self._runners.clear()
        self.actor.float()  # Whatever an earlier run left. Lightning converts after this for `bf16-true`.
        if stage == "fit" and self.tune_allocator and self.trainer.strategy.root_device.type == "cpu":
            keep_freed_memory()

    def teardown(self, stage: str) -> None:
        self._runners.clear()
        self._compute_type = torch.float32
        for model in self._frozen.values():
            model.cpu()

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Converts weights but not buffers: under `bf16-true`, rounded RoPE frequencies change the model."""
        buffers = [(module, dict(module._buffers)) for module in self.modules()]
        super().to(*args, **kwargs)
        for module, originals in buffers:
            for name, original in originals.items():
                if original is not None:
                    setattr(module, name, original.to(getattr(module, name).device))
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runners": {}}
