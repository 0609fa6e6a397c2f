"""Plain Transformers: length-sorted padded micro-batches, autocast, fused AdamW and `generate`."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks.workload import LEARNING_RATE, Stopwatch, Workload

# Ids, and the weight of each one's negative log-probability in the loss.
Weighted = tuple[list[int], list[float]]


def load(workload: Workload, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(workload.model, dtype=dtype).to(workload.device)


def padded(rows: list[list], device: str, side: str = "right") -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side).to(device)


def update(
    model: PreTrainedModel, optimizer: torch.optim.Optimizer, rows: list[Weighted], workload: Workload
) -> None:
    rows = sorted(rows, key=lambda row: len(row[0]))
    count = sum(weight != 0 for _, weights in rows for weight in weights)
    for start in range(0, len(rows), workload.micro_batch_rows):
        part = rows[start : start + workload.micro_batch_rows]
        ids, weights = (padded([row[column] for row in part], workload.device) for column in (0, 1))
        with torch.autocast(workload.device, torch.bfloat16, enabled=workload.bf16):
            logits = model(ids[:, :-1], use_cache=False).logits  # Padding on the right needs no mask.
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none"
        )
        (losses @ weights[:, 1:].flatten().float() / count).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def sample(model: PreTrainedModel, prompts: list[list[int]], workload: Workload) -> list[list[int]]:
    ids = padded(prompts, workload.device, "left")
    mask = padded([[1] * len(prompt) for prompt in prompts], workload.device, "left")
    rules = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    output = model.generate(ids, attention_mask=mask, max_new_tokens=workload.max_new_tokens, **rules)
    stops = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    rows = output[:, ids.shape[1] :].tolist()
    return [row[: next((at + 1 for at, id_ in enumerate(row) if id_ in stops), len(row))] for row in rows]


def groups(batch: list[tuple[list[int], list[bool]]], workload: Workload) -> list[list[int]]:
    return [ids for ids, _ in batch for _ in range(workload.group_size)]


def sft(workload: Workload, stopwatch: Stopwatch) -> None:
    model = load(workload)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    stopwatch.start()
    for batch in workload.encoded:
        update(model, optimizer, [(ids, [float(on) for on in trained]) for ids, trained in batch], workload)
        stopwatch.lap()


def grpo(workload: Workload, stopwatch: Stopwatch) -> None:
    """With one update for each rollout the ratio is 1, and the gradient is that of weighted likelihood."""
    model = load(workload)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    stopwatch.start()
    for batch in workload.encoded:
        prompts = groups(batch, workload)
        with torch.autocast(workload.device, torch.bfloat16, enabled=workload.bf16):
            completions = sample(model, prompts, workload)
        rewards = torch.tensor(stopwatch.reward(completions)).view(len(batch), -1)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        rows = [
            (prompt + completion, [0.0] * len(prompt) + [advantage] * len(completion))
            for prompt, completion, advantage in zip(
                prompts, completions, advantages.flatten().tolist(), strict=True
            )
        ]
        update(model, optimizer, rows, workload)
        stopwatch.lap()


def sampling(workload: Workload, stopwatch: Stopwatch) -> None:
    """`generate` at its best, with the weights stored in the compute type."""
    model = load(workload, torch.bfloat16 if workload.bf16 else torch.float32)
    stopwatch.start()
    for batch in workload.encoded:
        stopwatch.reward(sample(model, groups(batch, workload), workload))
        stopwatch.lap()
