"""The cost of each turn, for a reactive model and a Llama of its size: python -m benchmarks.memory_turns

Both have random weights, in fp32, and greedily write as many tokens. Memory is what a conversation keeps.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from litpost.data.interactions import InteractionFormat
from litpost.models.reactive import ReactiveConfig, ReactiveModel, ReactiveRunner
from litpost.models.reactive.new import new_tokenizer
from litpost.sampling import Request, SamplingRules
from litpost.sampling.reactive import ReactiveSampler

Turn = Callable[[np.ndarray], int]


def reactive(model: ReactiveModel, tokens: int) -> Turn:
    runner = ReactiveRunner(model)
    sampler, memory = ReactiveSampler(runner, InteractionFormat(new_tokenizer([], 300))), model.new_memory()

    def turn(query: np.ndarray) -> int:
        nonlocal memory
        [answer] = sampler.sample([Request(query, (0,), memory=memory[0])], SamplingRules(tokens, 0))
        memory = runner.write([np.append(query, answer.ids)], memory)
        return memory.nbytes

    return turn


def ordinary(model: LlamaForCausalLM, tokens: int) -> Turn:
    cache, unread = DynamicCache(), torch.zeros(1, 0).long()

    def turn(query: np.ndarray) -> int:
        nonlocal unread
        unread = torch.cat([unread, torch.from_numpy(query)[None]], 1)
        for _ in range(tokens):
            unread = model(unread, cache=cache, logits_to_keep=1).logits.argmax(-1)
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)

    return turn


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=32, help="in a query, and in an answer")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    shape = {"vocab_size": 8000, "hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8}
    ours = ReactiveModel(ReactiveConfig(num_hidden_layers=6, slots=256, **shape))
    theirs = LlamaForCausalLM(
        LlamaConfig(num_hidden_layers=18, max_position_embeddings=2**16, **shape)
    ).eval()
    shown = sorted({min(each, options.turns) for each in (1, 10, 25, 50, 100, options.turns)})
    print(f"| Turn | {' | '.join(map(str, shown))} |\n{'|---' * (len(shown) + 1)}|")
    for name, model, begin in (("Reactive", ours, reactive), ("Llama", theirs, ordinary)):
        seconds, sizes = [[] for _ in range(options.turns)], {}
        for repeat in range(options.repeats + 1):
            turn, rng = begin(model, options.tokens), np.random.default_rng(0)
            for index in range(options.turns if repeat else 1):
                started = time.perf_counter()
                sizes[index] = turn(rng.integers(10, 8000, options.tokens))
                seconds[index] += [time.perf_counter() - started] * bool(repeat)  # The first warms up.
        label = f"{name}, {model.num_parameters() / 1e6:.1f}M"
        print(f"| {label}: ms | {' | '.join(f'{1e3 * median(seconds[each - 1]):.0f}' for each in shown)} |")
        print(f"| {label}: MB | {' | '.join(f'{sizes[each - 1] / 1e6:.1f}' for each in shown)} |")


if __name__ == "__main__":
    main()
