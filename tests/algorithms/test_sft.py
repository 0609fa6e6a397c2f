import copy

import pytest
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from litpost import SFT, ChatData
from litpost.objectives import Linear
from tests.support import (
    PLAIN_SGD,
    assert_close_in_norm,
    chat,
    fit,
    flat,
    plain_log_probs,
    sft,
    trainer,
    uneven_chats,
)
from tests.tiny import tiny_model, tiny_tokenizer


def plain_loss(model, rows):
    """Transformers' own loss on a padded batch, with labels written out by hand."""
    tokenizer = tiny_tokenizer()
    turns = [[message["content"] for message in row["messages"]] for row in rows]
    prompts = [f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n" for asked, _ in turns]
    texts = [f"{prompt}{reply}<|im_end|>" for prompt, (_, reply) in zip(prompts, turns, strict=True)]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, prompt in enumerate(prompts):
        labels[row, : len(tokenizer.encode(prompt))] = -100
    return model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, labels=labels).loss


def test_each_batch_is_normalised_by_its_own_tokens_the_short_last_one_too():
    rows = uneven_chats(7)
    history = fit(sft(lr=0, micro_batch_tokens=90), ChatData(rows, batch_size=5, shuffle=False), steps=2)
    model = tiny_model()
    for step, batch in enumerate([rows[:5], rows[5:]]):
        loss = plain_loss(model, batch)
        assert history.metrics[step]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert_close_in_norm(
            history.gradients[step], flat(torch.autograd.grad(loss, list(model.parameters()))), 1e-5
        )


@pytest.mark.parametrize("batch_size", [1, 3, 64])
def test_validation_loss_is_the_mean_over_all_tokens(batch_size):
    data = ChatData(validation=uneven_chats(), validation_batch_size=batch_size)
    [metrics] = trainer().validate(sft(), data, verbose=False)
    assert metrics["val/loss"] == pytest.approx(plain_loss(tiny_model(), uneven_chats()).item(), rel=1e-5)


def test_losses_equal_trls_over_several_adamw_steps():
    # With no newline after the terminator, TRL's completion is exactly the reply and its terminator.
    template = tiny_tokenizer().chat_template.replace("<|im_end|>\n", "<|im_end|>")
    rows = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in uneven_chats(12)]
    config = SFTConfig(
        "trl",
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        learning_rate=1e-3,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
    )
    peer = SFTTrainer(
        tiny_model(), config, train_dataset=Dataset.from_list(rows), processing_class=tiny_tokenizer(template)
    )
    peer.train()
    module = SFT(
        tiny_model(), tokenizer=tiny_tokenizer(template), lr=1e-3, schedule=Linear(warmup=0, floor=0)
    )
    history = fit(module, ChatData(rows, batch_size=4, shuffle=False))
    for ours, theirs in (
        ("train/loss", "loss"),
        ("train/grad_norm", "grad_norm"),
        ("train/accuracy", "mean_token_accuracy"),
    ):
        expected = [entry[theirs] for entry in peer.state.log_history[:3]]
        tolerance = (
            {"abs": 0.02} if ours == "train/accuracy" else {"rel": 1e-5}
        )  # TRL averages micro-batch means.
        assert history.series(ours) == pytest.approx(expected, **tolerance)


def test_it_learns_to_reply_and_to_stop():
    facts = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black"}
    rows = [{"messages": chat(thing, colour)} for thing, colour in facts.items()]
    module, data = sft(lr=1e-2), ChatData(rows, rows, batch_size=4)
    fit(module, data, steps=80, limit_val_batches=0)
    [metrics] = trainer().validate(module, data, verbose=False)
    assert metrics["val/loss"] < 0.1 and metrics["val/accuracy"] == 1
    assert module.generate(list(facts), max_new_tokens=20) == list(facts.values())


def test_dropout_is_off_unless_asked_for():
    model = tiny_model("gpt2", resid_pdrop=0.3, attn_pdrop=0.3).train()
    exact = plain_loss(copy.deepcopy(model).eval(), uneven_chats()).item()
    assert fit(sft(actor=model, lr=0), uneven_chats(), steps=2).series("train/loss") == pytest.approx(
        [exact] * 2, rel=1e-5
    )

    data = ChatData(uneven_chats(), uneven_chats(), batch_size=7)
    history = fit(module := sft(actor=model, lr=0, dropout=True), data, steps=2)
    assert len({round(loss, 3) for loss in (exact, *history.series("train/loss"))}) == 3
    assert module.trainer.callback_metrics["val/loss"] == pytest.approx(exact, rel=1e-5)


def test_a_conversation_that_the_template_splits_is_trained_whole():
    template = tiny_tokenizer().chat_template.replace(
        "{{ message.content }}", "{{ '*' if loop.last and message.role == 'assistant' }}{{ message.content }}"
    )
    module = SFT(tiny_model(), tokenizer=tiny_tokenizer(template), micro_batch_tokens=1, **PLAIN_SGD)
    row = {"messages": chat("a", "first", "b", "second")}
    history = fit(module, [row], steps=1)
    sequences = module.encode(row, module.chat).sequences
    assert len(sequences) == 2
    expected = -torch.cat([plain_log_probs(tiny_model(), sequence) for sequence in sequences]).mean()
    assert history.series("train/loss") == pytest.approx([expected.item()], rel=1e-5)
