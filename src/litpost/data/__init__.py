"""From rows to token sequences, batches and packs."""

from litpost.data.chat import ChatFormat
from litpost.data.examples import Demonstration, Prompt
from litpost.data.module import Batch, ChatData
from litpost.data.pack import Pack
from litpost.data.planning import Planner, Update
from litpost.data.preferences import Feedback, Pair, Rating
from litpost.data.rows import Row
from litpost.data.sequences import TokenSequence

__all__ = [
    "Batch",
    "ChatData",
    "ChatFormat",
    "Demonstration",
    "Feedback",
    "Pack",
    "Pair",
    "Planner",
    "Prompt",
    "Rating",
    "Row",
    "TokenSequence",
    "Update",
]
