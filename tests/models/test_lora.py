import math
from pathlib import Path

import lightning as L
import pytest
import torch
from peft import AutoPeftModelForSequenceClassification, IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from litpost import DPO, GRPO, SFT, RewardModeling, UsageError
from litpost.graders import RewardModel
from litpost.models.lora import adapted_layers
from litpost.objectives import Constant
from tests.support import (
    assert_close_in_norm,
    dpo,
    fit,
    flat,
    gradient_of,
    grpo,
    gspo,
    kto,
    labelled,
    low_ids,
    pairs,
    plain_log_probs,
    ppo,
    prompts,
    reward_modeling,
    sft,
    uneven_chats,
)
from tests.tiny import tiny_model, tiny_tokenizer, with_sharp_head, with_vision_tower

IDS = torch.tensor([[1, 2, 3, 4, 5]])
MOE = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
KINDS = {
    "llama": (tiny_model, {}),
    "gpt2": (lambda: tiny_model("gpt2"), {}),
    "padded": (lambda: tiny_model("lfm2"), {}),
    "experts": (lambda: tiny_model("qwen3_moe", **MOE), {}),
    "vision": (with_vision_tower, {}),
    "rslora": (tiny_model, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
    "dora": (tiny_model, {"use_dora": True}),
    "tied-head": (lambda: tiny_model(tie_word_embeddings=True), {"target_modules": ["q_proj", "lm_head"]}),
    "embedding": (
        lambda: tiny_model(tie_word_embeddings=True),
        {"target_modules": ["q_proj", "embed_tokens"]},
    ),
    "saved-modules": (lambda: tiny_model(tie_word_embeddings=True), {"modules_to_save": ["lm_head", "norm"]}),
}

pytestmark = pytest.mark.filterwarnings("ignore:.*slower padded route", "ignore:.*tie_word_embeddings")


def trained(kind="llama", precision="32-true"):
    make, settings = KINDS[kind]
    module = sft(actor=make(), lora={"r": 4} | settings, lr=2e-2)
    fit(module, uneven_chats(), precision=precision)
    return module


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_and_samples_are_those_of_pefts_own_model(kind):
    module = trained(kind)
    sequences = [module.encode(row, module.chat).sequences[0] for row in uneven_chats()]
    loss = -torch.cat([plain_log_probs(module.actor, each) for each in sequences]).mean()
    expected = gradient_of(loss, module.actor)
    assert_close_in_norm(fit(module, uneven_chats(), steps=1).gradients[0], expected, 1e-4)

    [rollout] = fit(grpo(actor=module.actor, lr=0), prompts(2), steps=1).rollouts
    for each in rollout:
        found = torch.tensor(each.sampler_log_probs)
        torch.testing.assert_close(found, plain_log_probs(module.actor, each.sequences[0]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_both_exports_give_the_trained_logits_and_not_the_bases(kind):
    module, make = trained(kind, "bf16-mixed"), KINDS[kind][0]
    expected = module.actor(IDS).logits
    module.export("merged")
    module.export("adapter", merge=False)
    merged, report = AutoModelForCausalLM.from_pretrained("merged", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"] and not adapted_layers(merged)
    for model in (
        merged,
        PeftModel.from_pretrained(make(), "adapter", strict_adapter_check="error"),
        module.actor,
    ):
        torch.testing.assert_close(model(input_ids=IDS).logits, expected, atol=2e-5, rtol=1e-4)
    assert (make()(IDS).logits - expected).abs().max() > 0.05


def test_decoding_runs_no_adapter_layer():
    module, calls = sft(lora=True), []
    module.actor.model.layers[0].mlp.up_proj.lora_A.default.register_forward_hook(lambda *_: calls.append(1))
    module.generate(["Hi"], max_new_tokens=2)  # The first use checks the model's route.
    assert calls
    calls.clear()
    module.generate(["Hi"], max_new_tokens=8)
    assert not calls


@pytest.mark.parametrize(
    ("build", "rows", "metric"),
    [
        (sft, uneven_chats, "loss"),
        (dpo, pairs, "loss"),
        (kto, labelled, "loss"),
        (grpo, prompts, "reward"),
        (gspo, prompts, "reward"),
    ],
)
def test_only_the_adapter_learns(build, rows, metric):
    sampling = {"group_size": 8, "max_new_tokens": 3} if metric == "reward" else {}
    module = build(
        actor=with_sharp_head(),
        lora={"r": 8},
        lr=5e-3,
        schedule=Constant(),
        activation_checkpointing=True,
        **sampling,
    )
    series = fit(module, rows(), steps=40, precision="bf16-mixed").series(f"train/{metric}")
    assert series[-1] > series[0] + 0.2 if metric == "reward" else series[-1] < 0.7 * series[0]
    frozen = [weight for name, weight in module.actor.named_parameters() if "lora_" not in name]
    assert torch.equal(flat(frozen), flat(with_sharp_head().parameters()))


def test_the_reference_and_the_critic_take_no_second_copy_of_the_weights():
    module, sizes = (
        ppo(
            actor=tiny_model(hidden_size=256, intermediate_size=512).bfloat16(),
            lora={"r": 1},
            critic_warmup=0,
        ),
        [],
    )

    class Weigh(L.Callback):
        def on_train_batch_end(self, *_):
            tensors = [
                *module.parameters(),
                *module.reference.parameters(),
                *module.runners._casts._kept.values(),
            ]
            sizes.append(sum({each.data_ptr(): each.nbytes for each in tensors}.values()))

    fit(module, prompts(), steps=1, precision="bf16-mixed", callbacks=[Weigh()])
    assert sizes[0] < 1.1 * 2 * module.reference.num_parameters()
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}


@pytest.fixture
def adapter(model_folder):
    module = SFT(model_folder, lora={"r": 4}, lr=2e-2)
    fit(module, uneven_chats())
    module.export("adapter", merge=False)
    return module.actor(IDS).logits


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("way", ["actor", "lora", "peft", "merged"])
def test_continuing_an_adapter_takes_it_as_the_reference(adapter, model_folder, way, precision):
    def start():
        return {
            "actor": lambda: {"actor": "adapter"},
            "lora": lambda: {"actor": model_folder, "lora": "adapter"},
            "peft": lambda: {
                "actor": PeftModel.from_pretrained(tiny_model(), "adapter"),
                "tokenizer": tiny_tokenizer(),
            },
            "merged": lambda: {"actor": "adapter", "lora": False},
        }[way]()

    module = GRPO(graders=[low_ids], kl_beta=0.1, max_new_tokens=4, lr=1e-2, schedule=Constant(), **start())
    assert module.has_adapter == (way != "merged")
    first, second = fit(module, prompts(2), steps=2, precision=precision).series("train/kl")
    assert first == 0 < second
    torch.testing.assert_close(module.reference.float()(IDS).logits, adapter, atol=2e-5, rtol=1e-4)
    assert fit(DPO(**start()), pairs(), steps=1, precision=precision).series("train/loss") == pytest.approx(
        [math.log(2)]
    )


def test_an_adapter_without_a_tokenizer_uses_its_bases(adapter):
    for path in Path("adapter").iterdir():
        if not path.name.startswith("adapter"):
            path.unlink()
    assert SFT("adapter").tokenizer.chat_template == tiny_tokenizer().chat_template


def test_a_reward_models_adapter_keeps_its_head(model_folder):
    module = RewardModeling(model_folder, lora={"r": 4}, lr=1e-2)
    fit(module, pairs())
    module.export("adapter", merge=False)
    expected = module.actor(IDS).logits
    for model in (
        AutoPeftModelForSequenceClassification.from_pretrained("adapter", num_labels=1),
        RewardModel("adapter").model,
        RewardModeling("adapter").actor,
        RewardModeling(model_folder, lora="adapter").actor,
    ):
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-5, rtol=1e-4)


def test_a_reward_models_adapter_reads_its_score_where_the_merged_export_does():
    tiny_model().save_pretrained("base")
    tiny_tokenizer(None, pad_token=None).save_pretrained("base")
    module = RewardModeling("base", lora=True)
    module.export("merged")
    module.export("adapter", merge=False)
    merged, adapted = (RewardModel(name)(["there"], prompts=["Hi "]) for name in ("merged", "adapter"))
    assert adapted == pytest.approx(merged)


def test_an_adapter_on_trained_weights_does_not_name_the_untrained_ones(model_folder):
    first = SFT(model_folder)
    fit(first, uneven_chats(), steps=1)
    sft(actor=first.actor, lora=True).export("adapter", merge=False)
    with pytest.raises(UsageError, match="names no base model"):
        SFT("adapter")


def test_a_frozen_adapter_whose_biases_train_is_unfrozen():
    sft("gpt2", lora={"bias": "all"}).export("adapter", merge=False)
    module = sft(actor=PeftModel.from_pretrained(tiny_model("gpt2"), "adapter"))
    assert all(layer.lora_B.default.weight.requires_grad for layer in adapted_layers(module.actor).values())


def test_a_bf16_reward_model_takes_an_adapter_in_mixed_precision():
    module = reward_modeling(actor=reward_modeling().actor.bfloat16(), lora=True, lr=1e-2)
    first, *_, last = fit(module, pairs(), precision="bf16-mixed").series("train/loss")
    assert last < first


def test_a_new_adapter_follows_the_runs_seed_and_not_the_global_generator():
    def start(torch_seed):
        model = tiny_model()
        torch.manual_seed(torch_seed)
        return flat(sft(actor=model, lora=LoraConfig(r=2)).parameters())

    assert torch.equal(start(1), start(2))


def test_mistakes_are_named(adapter, model_folder):
    sft().export("whole")
    for message, mistake in {
        "no option 'rank'. Did you mean 'r'": lambda: sft(lora={"rank": 4}),
        "has 'v_prj', but no module": lambda: sft(lora={"target_modules": ["q_proj", "v_prj"]}),
        "for another kind of model": lambda: RewardModeling(model_folder, lora="adapter"),
        "Cannot use these lora settings": lambda: sft(lora={"r": 0}),
        "init_lora_weights must be": lambda: sft(lora={"init_lora_weights": "pissa_niter_2"}),
        "lora must be true": lambda: sft(lora=8),
        "only rsLoRA and DoRA": lambda: sft(lora={"alora_invocation_tokens": [1]}),
        "of type LoRA": lambda: sft(actor=get_peft_model(tiny_model(), IA3Config())),
        "Cannot load the adapter": lambda: sft(actor=tiny_model(num_hidden_layers=1), lora="adapter"),
        "has an adapter already": lambda: SFT("adapter", lora={"r": 8}),
        "Give its merged export": lambda: RewardModeling("adapter"),
        "no adapter to export": lambda: sft().export("out", merge=False),
        "it holds a whole model": lambda: sft(lora=True).export("whole", merge=False),
        "it holds an adapter": lambda: reward_modeling().export("adapter"),
    }.items():
        with pytest.raises(UsageError, match=message):
            mistake()
