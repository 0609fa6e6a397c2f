"""Text in, text out."""

from collections.abc import Sequence

from litpost.data import ChatFormat, Prompt
from litpost.data.rows import Content
from litpost.errors import require
from litpost.sampling.interface import Request, Sampler, SamplingRules
from litpost.sampling.stops import completion_text
from litpost.seeding import Purpose, derive_seed


def replies(
    sampler: Sampler,
    chat: ChatFormat,
    prompts: Sequence[Content],
    rules: SamplingRules,
    seed: int,
    context_length: int | None,
) -> list[str]:
    is_one_prompt = isinstance(prompts, str) or any(isinstance(each, dict) for each in prompts)
    require(not is_one_prompt, "generate takes a list of prompts. Put a single one in a list.")
    requests = [
        Request(Prompt.from_row({"prompt": prompt}, chat).ids, derive_seed(Purpose.GENERATION, seed, row))
        for row, prompt in enumerate(prompts)
    ]
    longest = max((len(request.prompt) for request in requests), default=0) + rules.max_new_tokens
    limit = context_length or longest
    require(longest <= limit, f"A prompt and max_new_tokens make {longest} tokens; the model takes {limit}.")
    return [completion_text(each.ids, rules, chat.tokenizer) for each in sampler.sample(requests, rules)]
