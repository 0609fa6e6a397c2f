"""The settings of a reactive model, which all of its parts share."""

from os import PathLike
from typing import Any, Literal, Self, get_args, get_type_hints

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init

from litpost.errors import require, require_choice, require_count
from litpost.models.loading import from_pretrained


class ReactiveConfig(PreTrainedConfig):
    """The shape of a reactive model.

    Args:
        vocab_size: Tokens in the vocabulary.
        hidden_size: The width of a token's state, and of a slot.
        intermediate_size: The width of the gated feed-forward layers.
        num_hidden_layers: In the decoder, the encoder and the memory alike.
        num_attention_heads: In every attention.
        max_position_embeddings: The most tokens in one interaction.
        slots: In each layer of the memory.
        memory_init: How the memory of a new conversation is drawn, once, when the model is made.
        learn_initial_memory: Train that memory too.
        memory_norm: Of the slots, before they attend. A running one divides by a moving average of their RMS.
        gate: How an update joins the memory. With none, it is added.
        gate_per_slot: One gate for each slot, and not one for a layer.
        dynamic_gate: Compute the gate from the memory and the update.
        slot_attention: First let slots attend to each other, or to the mean of the layers' slots.
        encoder_reads_memory: Give the encoder cross-attention too.
    """

    model_type = "litpost_reactive"

    def __init__(
        self,
        vocab_size: int = 8000,
        hidden_size: int = 512,
        intermediate_size: int = 1536,
        num_hidden_layers: int = 12,
        num_attention_heads: int = 16,
        max_position_embeddings: int = 1024,
        slots: int = 1024,
        memory_init: Literal["standard", "normal", "uniform", "ones", "zeros"] = "standard",
        learn_initial_memory: bool = True,
        memory_norm: Literal["rms", "layer", "running", "running_per_slot"] = "rms",
        gate: Literal["sigmoid", "tanh", "none"] = "sigmoid",
        gate_per_slot: bool = True,
        dynamic_gate: bool = False,
        slot_attention: Literal["none", "slots", "layers"] = "none",
        encoder_reads_memory: bool = False,
        **kwargs: Any,
    ) -> None:
        given = dict(locals())
        for name, kind in get_type_hints(ReactiveConfig.__init__).items():
            if kind is int:
                require_count(name, given[name])
            elif get_args(kind):
                require_choice(name, given[name], get_args(kind))
            if name not in ("kwargs", "return"):
                setattr(self, name, given[name])
        require(
            hidden_size % (2 * num_attention_heads) == 0,
            f"hidden_size must be a multiple of twice num_attention_heads; got {hidden_size}.",
        )
        super().__init__(**kwargs)

    def but(self, **changes: Any) -> Self:
        return type(self)(**self.to_dict() | changes)


class ReactivePart(PreTrainedModel):
    """Saves and loads by itself."""

    config_class = ReactiveConfig
    config: ReactiveConfig

    @classmethod
    def load(cls, source: str | PathLike) -> Self:
        """`from_pretrained`, which refuses a folder of another part, in place of leaving weights random."""
        part, report = from_pretrained(cls.from_pretrained, source, cls.__name__, output_loading_info=True)
        require(not report["missing_keys"], f"{source} does not hold a {cls.__name__}.")
        return part

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            init.normal_(module.weight, std=(3 * module.in_features) ** -0.5)
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight)
        elif hasattr(module, "start"):
            module.start()  # type: ignore[operator]
        if isinstance(getattr(module, "bias", None), nn.Parameter):
            init.zeros_(module.bias)  # type: ignore[arg-type]


def require_same_shape(*parts: ReactivePart) -> None:
    kinds = " and ".join(type(each).__name__ for each in parts)
    for name in (
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
    ):
        require(len({getattr(each.config, name) for each in parts}) == 1, f"The {kinds} differ in {name}.")
