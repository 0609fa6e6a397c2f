"""The work that every contender is given, and what each reports."""

import itertools
import random
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import AutoTokenizer

from litpost.data import ChatFormat, Demonstration, Pair, Prompt, Rating
from litpost.data.layouts import standardised
from litpost.data.sources import Part, row_of

LEARNING_RATE = 1e-6
BETA = 0.1  # DPO's, and the weight of PPO's KL penalty.
PAIRED = ("dpo", "reward")
IN_TURNS = ("env_grpo", "episodes")
TURNS = 4
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}

Encoded = tuple[list[int], list[bool]]


@dataclass
class Workload:
    """`batches` holds each step's rows; `encoded` holds them as (ids, trained) lists, two for a pair."""

    task: str
    model: str
    device: str
    bf16: bool
    group_size: int
    max_new_tokens: int
    micro_batch_rows: int
    lora: bool = False
    ranks: int = 1
    compile_layers: bool = False
    batches: list[list[dict]] = field(default_factory=list)
    encoded: list[list[Encoded]] = field(default_factory=list)

    @property
    def rows(self) -> list[dict]:
        return [row for batch in self.batches for row in batch]

    def fill(self, rows: list[dict], steps: int, batch_size: int) -> None:
        """Each batch is sorted by length, which is what suits the contenders that pad."""
        if len(rows) < batch_size:
            raise SystemExit(
                "There are fewer rows than a batch, and litpost would compute repeated ones once."
            )
        chat = ChatFormat(AutoTokenizer.from_pretrained(self.model))
        pairs = ((row, self._encode(row, chat)) for row in itertools.cycle(rows))
        for _ in range(steps):
            batch = sorted(
                itertools.islice(pairs, batch_size), key=lambda pair: max(len(ids) for ids, _ in pair[1])
            )
            self.batches.append([row for row, _ in batch])
            self.encoded.append([tokens for _, sides in batch for tokens in sides])

    def _encode(self, row: dict, chat: ChatFormat) -> list[Encoded]:
        if self.task == "reward":
            return [
                (each.inputs.tolist(), [])
                for each in Rating.from_row(row, chat, chat.tokenizer.pad_token_id).sequences
            ]
        if self.task not in ("sft", "dpo", "kto"):
            return [(Prompt.from_row(row, chat).ids.tolist(), [])]
        row = {name: each for name, each in row.items() if name != "label"}
        sequences = (Pair if self.task == "dpo" else Demonstration).from_row(row, chat).sequences
        if len(sequences) > 1 + (self.task == "dpo"):
            raise SystemExit(
                "This template splits conversations, so the contenders would train on other tokens."
            )
        return [(each.ids.tolist(), each.trained.tolist()) for each in sequences]


def load_rows(data: str, subset: str | None, split: str, columns: dict[str, str], seed: int) -> list[dict]:
    part = Part("train", data) if Path(data).is_file() else Part("train", data, subset, split)
    rows = [row_of(record) for _, record in part.records()]
    random.Random(seed).shuffle(rows)
    return [dict(standardised(row, columns, has_template=True)) for row in rows]


def as_pair(row: dict, other: dict) -> dict:
    """A row that is no pair rejects another row's completion."""
    if "chosen" in row:
        return row
    if "completion" in row:
        return {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
    if "messages" in row:
        return {"chosen": row["messages"], "rejected": [*row["messages"][:-1], other["messages"][-1]]}
    raise SystemExit("Pairs need a 'chosen', 'completion' or 'messages' column. Use --columns or --tasks.")


def as_prompt(row: dict) -> dict:
    """The row without its reply, as messages, so that every contender applies the chat template."""
    if "prompt" not in row and "messages" not in row:
        raise SystemExit("Sampling needs a 'prompt' or 'messages' column. Use --columns, or --tasks sft.")
    prompt = row["prompt"] if "prompt" in row else row["messages"][:-1]
    return {"prompt": [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt}


def as_feedback(row: dict, index: int) -> dict:
    reply = row.get("completion") or row.get("chosen") or row["messages"][-1:]
    reply = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    return as_prompt(row) | {"completion": reply, "label": index % 2 == 0}


def with_long_prompts(rows: list[dict], model: str, tokens: int) -> list[dict]:
    """Each prompt goes on with the next rows' prompts."""
    if not isinstance(rows[0].get("prompt"), str):
        raise SystemExit("--prompt-tokens needs a 'prompt' column of text.")
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer([f"{row['prompt']} " for row in rows], add_special_tokens=False).input_ids
    endless = (itertools.chain.from_iterable(itertools.cycle(ids[at:] + ids[:at])) for at in range(len(ids)))
    return [
        row | {"prompt": tokenizer.decode(list(itertools.islice(each, tokens)))}
        for row, each in zip(rows, endless, strict=True)
    ]


def observation(reply: str, rows: list[dict]) -> str:
    """In an episode, each reply is answered with another row's prompt."""
    return rows[zlib.crc32(reply.encode()) % len(rows)]["prompt"][-1]["content"]


class Stopwatch:
    """Records each step: when its sampling ended, the lengths of the completions, and when it ended."""

    def __init__(self) -> None:
        self.started = 0.0
        self.sampled: list[float] = []
        self.ends: list[float] = []
        self.completions: list[list[int]] = []

    def start(self) -> None:
        self.started = time.time()

    def lap(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append(time.time())

    def reward(self, completion_ids: list[list[int]], **_: object) -> list[float]:
        """Arbitrary and all different. With real rewards, litpost would skip the groups that tie."""
        self.sampled.append(time.time())
        self.completions.append([len(ids) for ids in completion_ids])
        return [zlib.crc32(repr(place).encode()) / 2**32 for place in enumerate(completion_ids)]
