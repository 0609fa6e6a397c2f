import copy
import math
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from litpost import ChatData, UsageError
from litpost.data.planning import minibatches
from litpost.objectives import Constant, Linear, Overlong
from litpost.seeding import Purpose, derive_seed
from tests.support import (
    PLAIN_SGD,
    assert_close_in_norm,
    fit,
    flat,
    gradient_of,
    low_ids,
    plain_log_probs,
    ppo,
    prompts,
    reward_modeling,
)
from tests.tiny import tiny_model, tiny_tokenizer, with_sharp_head


def plain_values(backbone, head, sequence):
    states = backbone(input_ids=torch.tensor(sequence.ids).long()[None]).last_hidden_state[0, :-1]
    return head(states)[torch.tensor(sequence.trained[1:]), 0]


def plain_entropy(model, sequence, temperature):
    logits = model(input_ids=torch.tensor(sequence.ids).long()[None]).logits[0, :-1] / temperature
    return torch.distributions.Categorical(logits=logits).entropy()[torch.tensor(sequence.trained[1:])]


def discounted(values, factor):
    return torch.stack(
        [sum(factor**gap * value for gap, value in enumerate(values[start:])) for start in range(len(values))]
    )


@pytest.mark.parametrize("shared", [False, True], ids=["separate", "shared"])
def test_minibatches_and_passes_follow_the_formula(shared):
    model, reference = tiny_model(), tiny_model(seed=1)
    module = ppo(
        reference=reference,
        shared_critic=shared,
        kl_beta=0.2,
        temperature=0.7,
        gamma=0.9,
        gae_lambda=0.8,
        entropy_bonus=0.05,
        value_weight=0.5,
        value_clip=0.02,
        critic_lr=0.03,
        critic_warmup=0,
        minibatch_size=4,
        passes=2,
        **PLAIN_SGD | {"lr": 0.02},
    )
    head, backbone = copy.deepcopy(module.value_head), model.model if shared else tiny_model().model
    history = fit(module, prompts(7), steps=1, gradient_clip_val=0)
    [rollout] = history.rollouts
    sequences = [each.sequences[0] for each in rollout]
    with torch.no_grad():
        old = [plain_log_probs(model, each, 0.7) for each in sequences]
        old_values = [plain_values(backbone, head, each) for each in sequences]
        advantages, returns = [], []
        for each, log_probs, values in zip(rollout, old, old_values, strict=True):
            rewards = -0.2 * (log_probs - plain_log_probs(reference, each.sequences[0], 0.7))
            rewards[-1] += each.reward
            advantages.append(
                discounted(rewards + 0.9 * torch.cat([values[1:], torch.zeros(1)]) - values, 0.9 * 0.8)
            )
            returns.append(discounted(rewards, 0.9))
    mean, deviation = torch.cat(advantages).mean(), torch.cat(advantages).std()

    critic = [head] if shared else [backbone, head]
    optimizer = torch.optim.SGD(
        [{"params": model.parameters()}, {"params": torch.nn.ModuleList(critic).parameters(), "lr": 0.03}],
        0.02,
    )
    updates = [
        part
        for number in (0, 1)
        for part in minibatches(range(7), 4, derive_seed(Purpose.MINIBATCHES, 0, number))
    ]
    losses = []
    for update, gradient in zip(updates, history.gradients, strict=True):
        terms = []
        for index in update:
            advantage = (advantages[index] - mean) / deviation
            ratio = (plain_log_probs(model, sequences[index], 0.7) - old[index]).exp()
            values = plain_values(backbone, head, sequences[index])
            near = old_values[index] + (values - old_values[index]).clamp(-0.02, 0.02)
            error = torch.max((values - returns[index]) ** 2, (near - returns[index]) ** 2)
            gain = torch.min(ratio * advantage, ratio.clamp(0.9, 1.1) * advantage)
            terms.append(0.5 * error / 2 - gain - 0.05 * plain_entropy(model, sequences[index], 0.7))
        losses.append(torch.cat(terms).mean())
        optimizer.zero_grad()
        losses[-1].backward(retain_graph=True)
        assert_close_in_norm(gradient, gradient_of(losses[-1], model, *critic), 1e-4)
        optimizer.step()
    metrics, targets = history.metrics[0], torch.cat(returns)
    assert metrics["train/loss"] == pytest.approx(torch.stack(losses).mean().item(), abs=1e-5)
    assert metrics["train/clipped"] > 0.02 and metrics["train/value_clipped"] > 0.02
    unexplained = (torch.cat(old_values) - targets).square().mean() / targets.var(correction=0)
    assert metrics["train/explained_variance"] == pytest.approx(1 - unexplained.item(), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"shared_critic": True}, {"lora": {"r": 8}, "lr": 5e-3}],
    ids=["separate", "shared", "lora"],
)
def test_it_learns(options):
    options = {
        "lr": 2e-3,
        "kl_beta": 0.001,
        "schedule": Constant(),
        "critic_warmup": 5,
        "passes": 2,
    } | options
    history = fit(ppo(actor=with_sharp_head(), max_new_tokens=4, **options), prompts(24), steps=50)
    rewards, errors = history.series("train/reward"), history.series("train/value_loss")
    assert np.mean(rewards[:5]) < 0.6 and np.mean(rewards[-3:]) > 0.85
    assert np.mean(errors[-3:]) < errors[0] / 4


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_with_dropout_in_the_config_the_first_kl_is_zero_and_nothing_is_clipped(precision):
    actor = tiny_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5).train()
    module = ppo(actor=actor, lr=0, passes=2, critic_warmup=0, value_clip=1e-9, micro_batch_tokens=60)
    [metrics] = fit(module, prompts(), steps=1, precision=precision).metrics
    assert metrics["train/kl"] == metrics["train/clipped"] == metrics["train/value_clipped"] == 0


def test_without_discount_or_kl_every_actions_return_is_the_score():
    module, planned = ppo(kl_beta=0, gae_lambda=1, whiten_advantages=False, overlong=Overlong(penalty=3)), []

    class Keep(L.Callback):
        def on_before_optimizer_step(self, *_):
            planned.extend(module._updates[0].items)

    [rollout] = fit(module, prompts(12), steps=1, callbacks=[Keep()]).rollouts
    assert len({each.sequences[0].ids[-1] for each in rollout if each.finished}) > 2
    assert not all(each.finished for each in rollout)
    for trajectory, item in zip(rollout, planned, strict=True):
        score = trajectory.reward - 3 * (trajectory.sequences[0].ids[-1] not in module.stop_ids)
        assert item.per_token["returns"] == pytest.approx([score] * trajectory.sampled_tokens, abs=1e-6)
        assert item.per_token["advantages"] == pytest.approx(score - item.per_token["values"], abs=1e-6)


def test_steps_checkpoints_and_schedules_count_batches():
    module = ppo(
        lr=0.1,
        schedule=Linear(warmup=0, floor=0),
        critic_lr=0.6,
        critic_schedule=Linear(warmup=3, floor=0),
        critic_warmup=1 / 3,
        minibatch_size=2,
        passes=3,
        optimizer=PLAIN_SGD["optimizer"],
    )
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    history = fit(module, prompts(4), steps=6, callbacks=[saver], enable_checkpointing=True)
    assert len(history.gradients) == 6 * 3 * 2
    assert sorted(path.stem for path in Path("saved").iterdir()) == ["step=2", "step=4", "step=6"]
    assert history.series("train/lr") == pytest.approx([0, 0, 0.1, 0.075, 0.05, 0.025])
    assert history.series("train/critic_lr") == pytest.approx([0.2, 0.4, 0.6, 0.6, 0.4, 0.2])


@pytest.mark.parametrize("shared", [False, True])
def test_the_warm_up_trains_the_critic_and_leaves_the_actor_and_its_optimizer_state(shared):
    module = ppo(lr=1e-2, weight_decay=0.5, critic_warmup=2, shared_critic=shared)
    head = flat(module.value_head.parameters())
    with pytest.warns(UserWarning, match="the actor will not change"):
        fit(module, prompts(), steps=2)
    assert torch.equal(flat(module.actor.parameters()), flat(tiny_model().parameters()))
    assert not torch.equal(flat(module.value_head.parameters()), head)
    assert set(module.trainer.optimizers[0].state).isdisjoint(module.actor.parameters())


def test_the_actor_and_the_critic_are_clipped_apart():
    module = ppo(critic_warmup=0, critic_max_grad_norm=1e-3, **PLAIN_SGD | {"lr": 1.0})
    before, size = flat(module.parameters()), len(flat(module.actor.parameters()))
    history = fit(module, prompts(), steps=1, gradient_clip_val=0.05)
    moved, [gradient] = history.weights - before, history.gradients
    assert [moved[:size].norm(), moved[size:].norm()] == pytest.approx([0.05, 1e-3], rel=1e-2)
    norms = [history.series(f"train/{name}")[0] for name in ("grad_norm", "critic_grad_norm")]
    assert norms == pytest.approx([gradient[:size].norm().item(), gradient[size:].norm().item()], rel=1e-4)


def test_a_resumed_run_ends_with_the_unbroken_runs_weights():
    def run(**options):
        module = ppo(lr=1e-3, critic_lr=2e-3, critic_warmup=2, passes=2, lora={"r": 2})
        return fit(module, ChatData(prompts(7), batch_size=3), steps=5, **options).weights

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = run(callbacks=[saver], enable_checkpointing=True)
    assert all(torch.equal(run(ckpt_path=f"saved/step={step}.ckpt"), unbroken) for step in (1, 3))
    with pytest.raises(UsageError, match=r"critic_lr: was .*, is now 0\.001"):
        fit(ppo(lr=1e-3, lora={"r": 2}), prompts(), ckpt_path="saved/step=1.ckpt")


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_reward_models_export_is_the_starting_critic(lora):
    scorer = reward_modeling("gpt2")
    scorer.export("reward")
    module = ppo(critic="reward", lora=lora, lr=1e-2)
    history = fit(module, prompts(), steps=1)
    values = [
        plain_values(scorer.actor.transformer, scorer.actor.score, each.sequences[0])
        for each in history.rollouts[0]
    ]
    assert history.series("train/value") == pytest.approx([torch.cat(values).mean().item()], abs=1e-6)
    assert history.series("train/critic_grad_norm")[0] > 0
    assert module.critic.wte.weight.requires_grad == (lora is None)


def test_unscored_completions_are_left_out():
    def skips_the_last(completion_ids, trainer_state):
        return [None] * 5 if trainer_state.global_step else [*low_ids(completion_ids)[:4], None]

    history = fit(ppo(graders=[skips_the_last], critic_warmup=0), prompts(5), steps=2)
    assert_close_in_norm(
        history.gradients[0], fit(ppo(critic_warmup=0), prompts(4), steps=1).gradients[0], 1e-5
    )
    assert not history.gradients[1].any() and math.isnan(history.series("train/value")[1])


def test_a_critic_with_another_tokenizer_is_refused():
    reward_modeling(tokenizer=tiny_tokenizer(controls=["<b>"])).export("reward")
    with pytest.raises(UsageError, match="The critic cannot read the actor's tokens: token 260"):
        ppo(critic="reward", tokenizer=tiny_tokenizer(controls=["<a>"]))


def test_a_prompt_must_fit_the_critics_context():
    with pytest.raises(UsageError, match="over the limit of 20"):
        fit(ppo(critic=tiny_model("gpt2", n_positions=30)), prompts(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"critic": "other", "shared_critic": True}, "critic cannot apply"),
        ({"gamma": 1.5}, "gamma must be a number from 0 to 1"),
        ({"critic_warmup": 1.5}, "critic_warmup must be a fraction"),
        ({"value_clip": 0}, "value_clip must be above 0"),
        ({"critic_lr": -1}, "critic_lr must be"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        ppo(**options)
