"""The least time in which this machine could do a step."""

import time
from collections.abc import Callable

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.workload import IN_TURNS, Workload
from litpost.data.sequences import as_ids
from litpost.data.tree import PrefixTree


def best_seconds(work: Callable[[], torch.Tensor], repeats: int = 20) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work().flatten()[0].item()  # Waits for the device.
        times.append(time.perf_counter() - started)
    return min(times)


class Limit:
    """Counts matrix products only, with shared prefixes once and the head on trained tokens."""

    def __init__(self, model: str, device: str, bf16: bool) -> None:
        self.device, self.dtype = device, torch.bfloat16 if bf16 else torch.float32
        self.flops = self.bandwidth = 0.0
        config = AutoConfig.from_pretrained(model)
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(config)
        self.head = skeleton.get_output_embeddings().weight.numel()
        self.body = skeleton.base_model.num_parameters(exclude_embeddings=True)
        self.weight_bytes = (self.head + self.body) * self.dtype.itemsize
        text = config.get_text_config()
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        self.per_pair = 2 * text.num_hidden_layers * text.num_attention_heads * head_size

    def measure(self) -> None:
        """The best of all calls stands, since a shared machine has slow moments."""
        size = 1024 if self.device == "cpu" else 8192
        left, right, product = torch.randn(3, size, size, device=self.device).to(self.dtype)
        seconds = best_seconds(lambda: torch.mm(left, right.T, out=product), 100)
        self.flops = max(self.flops, 2 * size**3 / seconds)
        block = torch.ones(1 << 28, device=self.device)
        self.bandwidth = max(self.bandwidth, block.nbytes / best_seconds(block.sum))

    def seconds(self, workload: Workload, step: int, completions: list[int]) -> float | None:
        if workload.lora or workload.task in (*IN_TURNS, "kto"):
            return None
        batch = workload.encoded[step]
        positions = PrefixTree([as_ids(ids) for ids, _ in batch]).positions
        given = self._forward(len(positions), int(positions.sum()), sum(sum(trained) for _, trained in batch))
        # In forward passes. A backward pass is two, and DPO's reference one.
        if passes := {"sft": 3, "dpo": 4, "reward": 3}.get(workload.task):
            return passes * given
        prompts = [len(ids) for ids, _ in batch for _ in range(workload.group_size)]
        decoding = written = 0.0
        for offset in range(max(completions)):
            contexts = [
                prompt + offset
                for prompt, length in zip(prompts, completions, strict=True)
                if length > offset
            ]
            products = self._forward(len(contexts), sum(contexts), len(contexts))
            written += products
            decoding += max(products, self.weight_bytes / self.bandwidth)
        # PPO also runs the old policy and the reference once, and a critic with no head four times.
        passes = {"sampling": 0, "grpo": 3, "gspo": 3, "ppo": 9}[workload.task]
        saved = 4 * self._forward(0, 0, sum(completions)) if workload.task == "ppo" else 0
        return given + decoding + passes * (given + written) - saved

    def _forward(self, tokens: int, attended_pairs: int, predicted: int) -> float:
        return 2 * (tokens * self.body + attended_pairs * self.per_pair + predicted * self.head) / self.flops
