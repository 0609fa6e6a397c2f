"""What litpost adds to Lightning's checkpoint, under the key `litpost`."""

from dataclasses import dataclass, fields
from typing import Any, Self

from litpost.checkpoints.settings import Settings
from litpost.errors import require

FORMAT = 1


@dataclass(frozen=True)
class Record:
    """Which run a checkpoint belongs to.

    Attributes:
        models: The algorithm and digests of the starting weights. Any use of the checkpoint needs them equal.
        settings: The data and the options, which a resume needs equal.
        actor: What an export needs besides weights. See `blueprint`.
    """

    models: Settings
    settings: Settings
    actor: dict[str, Any]

    def store(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["litpost"] = {"format": FORMAT, **vars(self)}

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> Self:
        require("litpost" in checkpoint, "The checkpoint was not written by a litpost module.")
        stored = checkpoint["litpost"]
        require(
            stored["format"] <= FORMAT,
            f"The checkpoint has format {stored['format']}, and this litpost reads up to {FORMAT}: upgrade.",
        )
        return cls(**{field.name: stored[field.name] for field in fields(cls)})
