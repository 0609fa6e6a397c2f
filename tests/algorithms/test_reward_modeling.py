import math

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import RewardConfig, RewardTrainer

from litpost import SFT, ChatData, RewardModeling, UsageError
from litpost.graders import RewardModel
from litpost.objectives import Constant
from tests.peer import SETTINGS, assert_same_gradients, train_peer
from tests.support import (
    PLAIN_SGD,
    assert_close_in_norm,
    chat,
    fit,
    flat,
    gradient_of,
    grpo,
    pairs,
    prompts,
    rated,
    reward_modeling,
    trainer,
)
from tests.tiny import CHATML, tiny_model, tiny_tokenizer


def loaded(module, folder="out"):
    module.export(folder)
    model, report = AutoModelForSequenceClassification.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model, AutoTokenizer.from_pretrained(folder)


def plain_scores(model, tokenizer, conversations, side="right"):
    texts = tokenizer.apply_chat_template(conversations, tokenize=False)
    return model(**tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")).logits[:, 0]


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "gpt2", "bloom"])
@pytest.mark.filterwarnings("ignore:.*slower padded route")
def test_the_loss_and_its_gradient_follow_the_formula(architecture):
    model, tokenizer = loaded(reward_modeling(architecture))
    module = RewardModeling("out", centering=0.3, micro_batch_tokens=100)
    history, losses, wins = fit(module, rated(), steps=1), [], []
    for row in rated():
        replies = [row[name] for name in ("chosen", "rejected", "completion") if name in row]
        scores = [plain_scores(model, tokenizer, [chat(row["prompt"], reply)])[0] for reply in replies]
        if "score" in row:
            losses.append((scores[0] - row["score"]) ** 2)
        else:
            losses.append(0.3 * sum(scores) ** 2 - logsigmoid(scores[0] - scores[1] - row.get("margin", 0)))
            wins.append(float(scores[0] > scores[1]))
    expected = torch.stack(losses).mean()
    assert history.series("train/loss") == pytest.approx([expected.item()], rel=1e-5)
    assert history.series("train/accuracy") == pytest.approx([sum(wins) / len(wins)])
    assert_close_in_norm(history.gradients[0], gradient_of(expected, model), 1e-4)


def test_three_steps_equal_trls():
    rows = [
        {side: chat(row["prompt"], row[side]) for side in ("chosen", "rejected")} | {"margin": index / 4}
        for index, row in enumerate(pairs())
    ]
    reward_modeling().export("start")
    module = RewardModeling("start", centering=0.1, **PLAIN_SGD | {"lr": 0.01})
    history = fit(module, rows, gradient_clip_val=0)
    config = RewardConfig(
        center_rewards_coefficient=0.1,
        max_steps=3,
        per_device_train_batch_size=7,
        **SETTINGS | {"learning_rate": 0.01},
    )
    gradients, logged = train_peer(RewardTrainer, rows, model="start", args=config)
    assert_same_gradients(history, gradients)
    assert history.series("train/loss") == pytest.approx([each["loss"] for each in logged], rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"lora": {"r": 4}}], ids=["full", "lora"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_it_learns_and_its_export_ranks_alike(options, precision):
    module = reward_modeling(lr=3e-3, schedule=Constant(), **options)
    history = fit(module, ChatData(pairs(24)[8:], pairs(8), batch_size=8), steps=21, precision=precision)
    assert history.metrics[-1]["val/accuracy"] == 1 and history.metrics[-1]["val/loss"] < 0.2
    chosen, rejected = plain_scores(*loaded(module), [chat("New", "yes yes "), chat("New", "nono")])
    assert chosen > rejected + 1


def test_a_loaded_language_model_is_left_as_it_was():
    model = tiny_model()
    fit(reward_modeling(actor=model, lr=1e-2), pairs(), steps=1)
    assert torch.equal(flat(model.parameters()), flat(tiny_model().parameters()))


@pytest.mark.filterwarnings("ignore:.*bf16-true")
def test_metrics_are_not_summed_in_half_precision():
    rows = [
        {"prompt": "p", "chosen": "ab"[index % 3 == 0], "rejected": "ba"[index % 3 == 0]}
        for index in range(420)
    ]
    module, data = reward_modeling(micro_batch_tokens=1), ChatData(validation=rows)
    [metrics] = trainer(precision="bf16-true").validate(module, data, verbose=False)
    assert abs(metrics["val/accuracy"] - 0.5) == pytest.approx(1 / 6, abs=1e-6)


def test_it_learns_target_scores():
    rows = [
        {"text": text * count, "score": score}
        for text, score in (("up", 2), ("down", -1))
        for count in (1, 2, 3)
    ]
    errors = fit(reward_modeling(lr=5e-3), rows, steps=40).series("train/squared_error")
    assert errors[0] > 2 and errors[-1] < 0.05


@pytest.mark.parametrize(
    "template", [CHATML, CHATML.replace("<|im_end|>\n", "<|im_end|>")], ids=["newline", "ends-in-pad"]
)
@pytest.mark.parametrize("pad", ["<|im_end|>", "</s>", None])
def test_a_multi_turn_score_is_the_same_alone_and_padded_and_reads_the_last_reply(template, pad):
    module = reward_modeling(tokenizer=tiny_tokenizer(template, pad_token=pad))
    model, tokenizer = loaded(module)
    talks = [chat("Hi", "Hello", "Well?", reply) for reply in ("Yes", "Nope", "Certainly not " * 3)]
    alone = torch.cat([plain_scores(model, tokenizer, [talk]) for talk in talks])
    assert torch.pdist(alone[:, None]).min() > 1e-3
    for side in ("left", "right"):
        torch.testing.assert_close(plain_scores(model, tokenizer, talks, side), alone)
    graded = RewardModel("out")([talk[-1:] for talk in talks], prompts=[talk[:-1] for talk in talks])
    assert graded == pytest.approx(alone.tolist(), abs=1e-6)
    rows = [{"messages": talk, "score": score} for talk, score in zip(talks, alone.tolist(), strict=True)]
    assert trainer().validate(module, ChatData(validation=rows), verbose=False)[0]["val/loss"] < 1e-10


def test_identical_replies_tie_and_an_empty_one_is_scored():
    history = fit(reward_modeling(), [{"prompt": "Hi", "chosen": "", "rejected": ""}], steps=1)
    assert history.series("train/loss") == pytest.approx([math.log(2)])
    assert history.series("train/accuracy") == [0.5] and not history.gradients[0].any()


def test_an_export_grades_a_rollout_and_continues_training():
    model, tokenizer = loaded(reward_modeling())
    [rollout] = fit(grpo(graders=[RewardModel("out", micro_batch_tokens=50)]), prompts(2), steps=1).rollouts
    talks = [chat(prompts(2)[each.row]["prompt"], each.text) for each in rollout]
    assert [each.reward for each in rollout] == pytest.approx(
        plain_scores(model, tokenizer, talks).tolist(), abs=1e-5
    )
    model.score.weight.data += 1
    model.save_pretrained("out")
    assert torch.equal(RewardModeling("out").actor.score.weight, model.score.weight)


def test_the_grader_joins_a_continued_turn():
    reward_modeling().export("out")
    whole, continued = RewardModel("out")(
        ["Yes indeed", [{"role": "assistant", "content": " indeed"}]], prompts=["Well?", chat("Well?", "Yes")]
    )
    assert whole == pytest.approx(continued, abs=1e-7)


def test_models_of_the_wrong_kind_and_rows_that_cannot_be_scored_are_refused(model_folder):
    reward_modeling(actor=tiny_model("gpt2", n_positions=40)).export("out")
    two_labels = AutoModelForSequenceClassification.from_config(tiny_model().config)
    for message, mistake in {
        "must be a causal language model": lambda: SFT("out"),
        "must be a sequence classifier": lambda: RewardModel(model_folder),
        "has 2 labels": lambda: reward_modeling(actor=two_labels),
        "no sequence classifier for it": lambda: reward_modeling("cohere"),
        "writes no text": lambda: reward_modeling().generate(["Hi"]),
        "cannot be truncated": lambda: fit(reward_modeling(), ChatData(pairs(), long_rows="truncate")),
        "the reward model takes 40": lambda: RewardModel("out")(["la" * 30], prompts=["Hi"]),
        "Wrap a model in RewardModel": lambda: grpo(graders=["out"]),
    }.items():
        with pytest.raises(UsageError, match=message):
            mistake()
