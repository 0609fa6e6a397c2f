"""Plain Transformers: length-sorted padded micro-batches, autocast, fused AdamW and `generate`."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from benchmarks.workload import (
    BETA,
    LEARNING_RATE,
    LORA,
    PAIRED,
    TURNS,
    Encoded,
    Stopwatch,
    Workload,
    observation,
)

# Ids, and the weight of each one's negative log-probability in the loss.
Weighted = tuple[list[int], list[float]]


def load(workload: Workload, kind: type = AutoModelForCausalLM) -> PreTrainedModel:
    if not workload.lora:
        return kind.from_pretrained(workload.model, dtype=torch.float32).to(workload.device)
    from peft import LoraConfig, get_peft_model

    return get_peft_model(load_frozen(workload, kind), LoraConfig(**LORA)).get_base_model()


def padded(rows: list[list], device: str, side: str = "right") -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side).to(device)


def load_frozen(workload: Workload, kind: type = AutoModelForCausalLM) -> PreTrainedModel:
    dtype = torch.bfloat16 if workload.bf16 else torch.float32
    return kind.from_pretrained(workload.model, dtype=dtype).to(workload.device).requires_grad_(False)


def autocast(workload: Workload) -> torch.autocast:
    return torch.autocast(workload.device, torch.bfloat16, enabled=workload.bf16)


def micro_batches(rows: list, workload: Workload) -> list[list]:
    size = workload.micro_batch_rows + workload.micro_batch_rows % 2 * (workload.task in PAIRED)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def columns(rows: list[Weighted] | list[Encoded], workload: Workload) -> tuple[Tensor, Tensor]:
    """The ids, and the weights of all but the first."""
    ids, weights = (padded([row[column] for row in rows], workload.device) for column in (0, 1))
    return ids, weights[:, 1:].float()


def log_probs(model: PreTrainedModel, ids: Tensor, workload: Workload) -> Tensor:
    with autocast(workload):
        logits = model(ids[:, :-1], use_cache=False).logits  # Padding on the right needs no mask.
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none"
    )
    return -losses.view(len(ids), -1)


class Scorer(torch.nn.Module):
    """One number at each token: a reward model, or a critic."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload = workload
        self.backbone = load(workload, AutoModel)
        self.head = torch.nn.Linear(self.backbone.config.hidden_size, 1)
        self.to(workload.device)

    def forward(self, ids: Tensor) -> Tensor:
        with autocast(self.workload):
            states = self.backbone(ids, use_cache=False).last_hidden_state
        return self.head(states.float())[..., 0]


def adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], LEARNING_RATE, fused=True
    )


def step(optimizer: torch.optim.Optimizer) -> None:
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def update(
    model: PreTrainedModel, optimizer: torch.optim.Optimizer, rows: list[Weighted], workload: Workload
) -> None:
    count = sum(weight != 0 for _, weights in rows for weight in weights)
    for part in micro_batches(sorted(rows, key=lambda row: len(row[0])), workload):
        ids, weights = columns(part, workload)
        (-(log_probs(model, ids, workload) * weights).sum() / count).backward()
    step(optimizer)


def sample(model: PreTrainedModel, prompts: list[list[int]], workload: Workload) -> list[list[int]]:
    ids = padded(prompts, workload.device, "left")
    mask = padded([[1] * len(prompt) for prompt in prompts], workload.device, "left")
    rules = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    output = model.generate(ids, attention_mask=mask, max_new_tokens=workload.max_new_tokens, **rules)
    stops = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    rows = output[:, ids.shape[1] :].tolist()
    return [row[: next((at + 1 for at, id_ in enumerate(row) if id_ in stops), len(row))] for row in rows]


def groups(batch: list[Encoded], workload: Workload) -> list[list[int]]:
    return [ids for ids, _ in batch for _ in range(workload.group_size)]


def sft(workload: Workload, stopwatch: Stopwatch) -> None:
    model = load(workload)
    optimizer = adamw(model)
    stopwatch.start()
    for batch in workload.encoded:
        update(model, optimizer, [(ids, [float(on) for on in trained]) for ids, trained in batch], workload)
        stopwatch.lap()


def log_ratios(
    model: PreTrainedModel, reference: PreTrainedModel, rows: list[Encoded], workload: Workload
) -> Tensor:
    ids, trained = columns(rows, workload)
    return ((log_probs(model, ids, workload) - log_probs(reference, ids, workload)) * trained).sum(1)


def dpo(workload: Workload, stopwatch: Stopwatch) -> None:
    model, reference = load(workload), load_frozen(workload)
    optimizer = adamw(model)
    stopwatch.start()
    for batch in workload.encoded:
        for part in micro_batches(batch, workload):
            ratios = log_ratios(model, reference, part, workload)
            (-logsigmoid(BETA * (ratios[::2] - ratios[1::2])).sum() / (len(batch) // 2)).backward()
        step(optimizer)
        stopwatch.lap()


def kto(workload: Workload, stopwatch: Stopwatch) -> None:
    model, reference = load(workload), load_frozen(workload)
    optimizer = adamw(model)
    stopwatch.start()
    for batch, rows in zip(workload.encoded, workload.batches, strict=True):
        starts = [trained.index(True) for _, trained in batch]
        mismatched = [
            tuple(batch[at - 1][side][: starts[at - 1]] + batch[at][side][starts[at] :] for side in (0, 1))
            for at in range(len(batch))
        ]
        with torch.no_grad():
            parts = micro_batches(sorted(mismatched, key=lambda row: len(row[0])), workload)
            kl = (
                torch.cat([log_ratios(model, reference, part, workload) for part in parts])
                .mean()
                .clamp(min=0)
            )
        for part, own in zip(micro_batches(batch, workload), micro_batches(rows, workload), strict=True):
            signs = kl.new_tensor([-1 if row["label"] else 1 for row in own])
            losses = (signs * BETA * (log_ratios(model, reference, part, workload) - kl)).sigmoid()
            (losses.sum() / len(batch)).backward()
        step(optimizer)
        stopwatch.lap()


def reward(workload: Workload, stopwatch: Stopwatch) -> None:
    model = Scorer(workload)
    optimizer = adamw(model)
    stopwatch.start()
    for batch in workload.encoded:
        for part in micro_batches([ids for ids, _ in batch], workload):
            scores = model(padded(part, workload.device))[range(len(part)), [len(ids) - 1 for ids in part]]
            (-logsigmoid(scores[::2] - scores[1::2]).sum() / (len(batch) // 2)).backward()
        step(optimizer)
        stopwatch.lap()


def ppo(workload: Workload, stopwatch: Stopwatch) -> None:
    """One update for each rollout, so neither clip acts. The discount is 1 and lambda 0.95."""
    model, reference, critic = load(workload), load_frozen(workload), Scorer(workload)
    optimizers = adamw(model), adamw(critic)
    stopwatch.start()
    for batch in workload.encoded:
        prompts = groups(batch, workload)
        with autocast(workload):
            completions = sample(model, prompts, workload)
        rows = [
            (prompt + completion, [0.0] * len(prompt) + [1.0] * len(completion), score)
            for prompt, completion, score in zip(
                prompts, completions, stopwatch.reward(completions), strict=True
            )
        ]
        parts = []
        for part in micro_batches(sorted(rows, key=lambda row: len(row[0])), workload):
            ids, mask = columns(part, workload)
            with torch.no_grad():
                old, values = log_probs(model, ids, workload), critic(ids[:, :-1]) * mask
                rewards = -BETA * (old - log_probs(reference, ids, workload)) * mask
            rewards[range(len(part)), [len(row[0]) - 2 for row in part]] += rewards.new_tensor(
                [row[2] for row in part]
            )
            advantages = rewards + torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
            for place in reversed(range(ids.shape[1] - 2)):
                advantages[:, place] += 0.95 * advantages[:, place + 1]
            parts.append((ids, mask, old, advantages, rewards.flip(1).cumsum(1).flip(1)))
        trained = torch.cat([advantages[mask > 0] for _, mask, _, advantages, _ in parts])
        for ids, mask, old, advantages, returns in parts:
            gains = (
                (log_probs(model, ids, workload) - old).exp() * (advantages - trained.mean()) / trained.std()
            )
            (-(gains * mask).sum() / len(trained)).backward()
            (0.05 * ((critic(ids[:, :-1]) - returns).square() * mask).sum() / len(trained)).backward()
        for optimizer in optimizers:
            step(optimizer)
        stopwatch.lap()


def grpo(workload: Workload, stopwatch: Stopwatch) -> None:
    """With one update for each rollout the ratio is 1, and the gradient is that of weighted likelihood."""
    model = load(workload)
    optimizer = adamw(model)
    stopwatch.start()
    for batch in workload.encoded:
        prompts = groups(batch, workload)
        with autocast(workload):
            completions = sample(model, prompts, workload)
        rows = [
            (prompt + completion, [0.0] * len(prompt) + [1.0] * len(completion))
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        update(model, optimizer, by_advantage(rows, stopwatch.reward(completions), workload), workload)
        stopwatch.lap()


gspo = grpo  # At a ratio of 1, only the tokens' weights differ.


def by_advantage(rows: list[Weighted], scores: list[float], workload: Workload) -> list[Weighted]:
    rewards = torch.tensor(scores).view(-1, workload.group_size)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    return [
        (ids, [advantage * each for each in weights])
        for (ids, weights), advantage in zip(rows, advantages.flatten().tolist(), strict=True)
    ]


def sampling(workload: Workload, stopwatch: Stopwatch) -> None:
    """`generate` at its best, with the weights stored in the compute type."""
    model = load_frozen(workload)
    stopwatch.start()
    for batch in workload.encoded:
        stopwatch.reward(sample(model, groups(batch, workload), workload))
        stopwatch.lap()


def play(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch: list[dict], workload: Workload
) -> tuple[list[Weighted], list[list[int]]]:
    """One batched call of `generate` on the whole histories, for each turn. Also gives what was sampled."""
    histories = [list(row["prompt"]) for row in batch for _ in range(workload.group_size)]
    rows: list[Weighted] = [([], []) for _ in histories]
    sampled: list[list[int]] = [[] for _ in histories]
    for _ in range(TURNS):
        prompts = tokenizer.apply_chat_template(histories, add_generation_prompt=True, return_dict=False)
        for at, (prompt, ids) in enumerate(zip(prompts, sample(model, prompts, workload), strict=True)):
            reply = tokenizer.decode(ids, skip_special_tokens=True)
            histories[at] += [{"role": "assistant", "content": reply}]
            histories[at] += [{"role": "user", "content": observation(reply, workload.rows)}]
            rows[at] = prompt + ids, (rows[at][1] + [0.0] * len(prompt))[: len(prompt)] + [1.0] * len(ids)
            sampled[at] += ids
    return rows, sampled


def episodes(workload: Workload, stopwatch: Stopwatch) -> None:
    model, tokenizer = load_frozen(workload), AutoTokenizer.from_pretrained(workload.model)
    stopwatch.start()
    for batch in workload.batches:
        stopwatch.reward(play(model, tokenizer, batch, workload)[1])
        stopwatch.lap()


def env_grpo(workload: Workload, stopwatch: Stopwatch) -> None:
    model, tokenizer = load(workload), AutoTokenizer.from_pretrained(workload.model)
    optimizer = adamw(model)
    stopwatch.start()
    for batch in workload.batches:
        with autocast(workload):
            rows, sampled = play(model, tokenizer, batch, workload)
        update(model, optimizer, by_advantage(rows, stopwatch.reward(sampled), workload), workload)
        stopwatch.lap()
