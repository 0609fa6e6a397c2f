import numpy as np
import pytest
import torch

from litpost import UsageError
from litpost.data import ChatFormat, TokenSequence
from litpost.data.sequences import as_ids
from litpost.models import LanguageModel
from litpost.sampling import Request, SamplingRules, declared_stop_ids, sampler_for
from tests.support import plain_log_probs
from tests.tiny import ARCHITECTURES, EOS, TURN_END, tiny_model, tiny_tokenizer, with_large_biases

pytestmark = pytest.mark.filterwarnings("ignore:.*slower padded route")

PROMPTS = [[1, 2, 3, 4, 5, 6, 7, 8, 9], [1, 2, 3, 50], [1, 2, 3], [77], list(range(100, 140))]
COMMON_STOPS = tuple(range(0, 256, 12))
BOTH_ROUTES = pytest.mark.parametrize("architecture", ["llama", "lfm2"])
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
]


def sampler(model, pack_tokens=1024, cache_bytes=None, dtype=torch.float32):
    return sampler_for(LanguageModel(model, dtype), tiny_tokenizer(), pack_tokens, cache_bytes)


def requests(prompts=PROMPTS, samples=3, seed=0):
    return [
        Request(as_ids(ids), (seed, row, sample))
        for row, ids in enumerate(prompts)
        for sample in range(samples)
    ]


def ids_of(completions):
    return [completion.ids for completion in completions]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_equals_generate(architecture, device):
    model = tiny_model(architecture).to(device)
    stops = (7, 19, TURN_END)
    found = sampler(model).sample(requests(samples=1), SamplingRules(40, temperature=0, stop_ids=stops))
    for prompt, completion in zip(PROMPTS, found, strict=True):
        ids = torch.tensor([prompt], device=device)
        options = {"max_new_tokens": 40, "do_sample": False, "eos_token_id": list(stops)}
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert completion.ids == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "lfm2"])
def test_log_probs_are_the_full_softmax_at_the_sampling_temperature(architecture, device):
    model = tiny_model(architecture).to(device)
    rules = SamplingRules(70, temperature=0.6, top_k=40, top_p=0.9, stop_ids=COMMON_STOPS[:4])
    for request, completion in zip(requests(), sampler(model).sample(requests(), rules), strict=True):
        expected = plain_log_probs(model, TokenSequence.of_completion(request.prompt, completion.ids), 0.6)
        torch.testing.assert_close(torch.tensor(completion.log_probs), expected.cpu(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gemma3_text", "gpt2", "lfm2"])
def test_bf16_log_probs_are_near_the_exact_ones(architecture):
    model = tiny_model(architecture)
    completions = sampler(model, dtype=torch.bfloat16).sample(
        requests(), SamplingRules(70, stop_ids=COMMON_STOPS[:4])
    )
    for request, completion in zip(requests(), completions, strict=True):
        expected = plain_log_probs(model, TokenSequence.of_completion(request.prompt, completion.ids))
        torch.testing.assert_close(torch.tensor(completion.log_probs), expected, atol=0.15, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize(("pack_tokens", "cache_bytes"), [(1, 1), (12, 60_000), (1024, 150_000)])
def test_budgets_change_no_sample(architecture, pack_tokens, cache_bytes):
    model, rules = tiny_model(architecture), SamplingRules(50, stop_ids=COMMON_STOPS[:8])
    expected = ids_of(sampler(model).sample(requests(), rules))
    assert len(set(map(len, expected))) > 4
    assert ids_of(sampler(model, pack_tokens, cache_bytes).sample(requests(), rules)) == expected


@BOTH_ROUTES
def test_a_sample_depends_on_its_seed_alone(architecture):
    engine, rules = sampler(tiny_model(architecture)), SamplingRules(8)
    together = ids_of(engine.sample(requests(), rules))
    assert len({tuple(ids) for ids in together}) == len(together)
    assert ids_of(engine.sample(requests()[::-2], rules)) == together[::-2]
    assert not any(ids in together for ids in ids_of(engine.sample(requests(seed=1), rules)))


def test_prompts_run_once_and_waiting_rows_take_finished_rows_places():
    model, calls = tiny_model(), []
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, __: calls.append(inputs[0].shape[1]))
    token_bytes = 2 * 2 * 2 * 8 * 4  # Layers, keys and values, heads, head size, fp32.
    engine = sampler(model, cache_bytes=(32 + 4 * 64) * token_bytes)  # One prompt and four rows.
    calls.clear()
    found = engine.sample(requests([PROMPTS[0]], samples=40), SamplingRules(55, stop_ids=COMMON_STOPS))
    prefill, *decodes = calls
    assert prefill == len(PROMPTS[0])
    assert sum(decodes) == sum(len(ids) - 1 for ids in ids_of(found))
    assert max(decodes) == 4
    in_fixed_batches = sum(max(map(len, ids_of(found)[start : start + 4])) for start in range(0, 40, 4))
    assert len(decodes) < 0.75 * in_fixed_batches


@BOTH_ROUTES
def test_the_models_own_generation_settings_are_not_inherited(architecture):
    plain, opinionated = (tiny_model(architecture, initializer_range=0.01) for _ in range(2))
    opinionated.generation_config.update(do_sample=True, temperature=0.01, top_k=1, repetition_penalty=5.0)
    wanted, rules = requests([[1, 2, 3]], samples=100), SamplingRules(3, temperature=1.0)
    found = ids_of(sampler(opinionated).sample(wanted, rules))
    assert found == ids_of(sampler(plain).sample(wanted, rules))
    ranks = plain(torch.tensor([[1, 2, 3]])).logits[0, -1].argsort(descending=True).argsort()
    assert np.mean([ranks[ids[0]] >= 50 for ids in found]) > 0.6


@BOTH_ROUTES
def test_any_stop_id_ends_a_completion_and_stays_in_it(architecture):
    found = sampler(tiny_model(architecture)).sample(
        requests(samples=8), SamplingRules(8, stop_ids=COMMON_STOPS)
    )
    for completion in found:
        assert not set(completion.ids[:-1]) & set(COMMON_STOPS)
        assert completion.finished == (completion.ids[-1] in COMMON_STOPS)
        assert completion.finished or len(completion.ids) == 8
    assert len({completion.ids[-1] for completion in found if completion.finished}) > 1
    assert not all(completion.finished for completion in found)


def test_stop_ids_come_from_the_model_the_tokenizer_and_the_template():
    model = tiny_model()
    model.generation_config.eos_token_id = [5, 6]
    assert declared_stop_ids(model, ChatFormat(tiny_tokenizer(eos_token="</s>"))) == (5, 6, EOS, TURN_END)


@BOTH_ROUTES
def test_a_stop_string_of_several_tokens_ends_a_completion(architecture):
    model, tokenizer = tiny_model(architecture), tiny_tokenizer()
    whole = sampler(model).sample(requests()[:1], SamplingRules(200))[0].ids
    end = next(end for end in range(5, 200) if max(whole[end - 3 : end]) < 94)  # Three ASCII characters.
    rules = SamplingRules(200, stop_strings=("never", tokenizer.decode(whole[end - 3 : end])))
    [completion] = sampler(model).sample(requests()[:1], rules)
    assert (completion.ids, completion.finished) == (whole[:end], True)


def test_large_key_biases_do_not_drown_bf16_sampling():
    model = with_large_biases()
    completions = sampler(model, dtype=torch.bfloat16).sample(requests(), SamplingRules(30))
    for request, completion in zip(requests(), completions, strict=True):
        expected = plain_log_probs(model, TokenSequence.of_completion(request.prompt, completion.ids))
        assert (torch.tensor(completion.log_probs) - expected).abs().mean() < 0.03


def test_a_diverged_model_is_reported():
    model = tiny_model()
    engine = sampler(model)
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(UsageError, match="logits are not finite"):
        engine.sample(requests(), SamplingRules(3))
