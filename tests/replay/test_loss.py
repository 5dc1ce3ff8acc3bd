"""The KL term, against a frozen second model."""

import copy

import folds
import pytest
import torch
from folds import SGD
from helpers import config, numbered_chats, trainer
from hypothesis import given
from hypothesis import strategies as st
from peft import PromptTuningConfig
from replays import FRACTION, RATE, assert_same_as_with_two_models, model, replayed_in, replaying, with_two_models
from saved_runs import lora
from torch.nn.functional import cross_entropy, kl_div
from vision_models import FAMILIES, as_at_inference, seeing, sharing_images
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import SFTTrainer, load_data
from trl_ext.fold import SoftTargets, head


@given(st.integers(0, 9), st.integers(1, 9), st.integers(1, 12), st.integers(0, 99))
def test_the_lm_heads_gradient_is_that_of_cross_entropy_and_the_whole_kl_divergence(hard, soft, tile, seed):
    torch.manual_seed(seed)
    layer, hidden = torch.nn.Linear(6, 11), torch.randn(hard + soft, 6, requires_grad=True)
    targets, weights, start = (
        torch.randint(11, (hard + soft,)),
        torch.rand(hard + soft),
        torch.randn(soft, 11).log_softmax(1),
    )
    log_probs, ids = start.topk(10)  # the rest is then one token
    scores = head.score(layer, hidden, targets, weights, tile, SoftTargets(ids, log_probs))
    ours = layer(hidden).log_softmax(1)
    losses = cross_entropy(ours[:hard], targets[:hard], reduction="none")
    losses = torch.cat([losses, kl_div(ours[hard:], start, reduction="none", log_target=True).sum(1)])
    torch.testing.assert_close(-scores.values[0], losses, rtol=0, atol=2e-3)
    wanted = [hidden, *layer.parameters()]
    found, expected = torch.autograd.grad(scores.loss, wanted), torch.autograd.grad(losses @ weights, wanted)
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-3)


class OwnLoss(SFTTrainer):
    def compute_loss(self, *arguments, **options):
        return super().compute_loss(*arguments, **options)


def with_scaled_logits():
    return tiny_model(chatml_tokenizer(), "granite", logits_scaling=0.8, initializer_range=0.3)


CASES = {
    "full": lambda: replaying(model()),
    "lora": lambda: replaying(model(), adapter=lora(init_lora_weights=False)),
    "accumulated": lambda: replaying(model(), per_device_train_batch_size=2, gradient_accumulation_steps=4),
    "hybrid": lambda: replaying(model("hybrid")),
    "recurrent": lambda: replaying(model("mamba")),
    "TRL's LM head": lambda: replaying(with_scaled_logits()),
    "TRL's step": lambda: replaying(
        model(), share_prefixes=False, per_device_train_batch_size=2, gradient_accumulation_steps=4
    ),
    "a subclass's loss": lambda: replaying(model(), OwnLoss),
}


@pytest.mark.parametrize("name", CASES)
def test_two_steps_equal_those_with_a_frozen_second_model(name):
    run, start, samples = CASES[name]()
    assert [len(each) for each in samples] == [4, 4] and (run.trainer._step is None) == (
        name.endswith(("step", "loss"))
    )
    assert run.trainer._scorer.uses_own_head(as_stock=False) == (not name.startswith("TRL's"))
    assert_same_as_with_two_models(run, start, samples)


def test_replayed_rows_join_the_datas_micro_batch():
    run, _, _ = replaying(model())
    run.trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: (
            sizes.append(args[0].numel()) if torch.is_grad_enabled() and run.trainer.state.global_step else None
        )
    )
    sizes = []
    run.trainer.train()
    assert len(sizes) == 1 and sizes[0] > folds.run(SFTTrainer, model()).tokens[-1]


@pytest.mark.parametrize("family", FAMILIES)
def test_beside_images_two_steps_equal_those_with_a_second_model(family):
    (processor, built), rows = seeing(family), sharing_images()[:2]
    start, args = (
        copy.deepcopy(built),
        config(**SGD | {"learning_rate": RATE}, replay_fraction=FRACTION, per_device_train_batch_size=2),
    )
    (ours := SFTTrainer(built, args, train_dataset=load_data(rows), processing_class=processor)).train()

    def data_loss(model):
        logits, targets = [], []
        for messages in (row["messages"] for row in rows):
            inputs, first = as_at_inference(processor, messages), as_at_inference(processor, messages[:1], True)
            ids, first = inputs["input_ids"][0], first["input_ids"].shape[1]
            end = first + ids[first:].tolist().index(processor.tokenizer.eos_token_id) + 1
            logits.append(model(**inputs).logits[0, first - 1 : end - 1])
            targets.append(ids[first:end])
        return cross_entropy(torch.cat(logits), torch.cat(targets))

    _, moved = with_two_models(start, [replayed_in(ours, step) for step in (0, 1)], data_loss)
    found = {name: w.detach() - start.get_parameter(name) for name, w in built.named_parameters()}
    torch.testing.assert_close(found, moved, rtol=0, atol=1e-4)


def test_replay_is_off_unless_it_is_set():
    built = trainer(numbered_chats(4), max_steps=1, logging_steps=1)
    built.train()
    assert built._replayer is None and "replay_kl" not in built.state.log_history[0]


def test_a_trainer_that_would_skip_the_replay_is_stopped():
    class OwnStep(SFTTrainer):
        def training_step(self, model, inputs, *_):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    with pytest.raises(ValueError, match="training_step doesn't replay"):
        replaying(model(), OwnStep)


def test_replay_is_refused_where_it_cant_work():
    prompt = {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}
    with pytest.raises(ValueError, match="Replay doesn't work with prompt tuning"):
        trainer(numbered_chats(4), given=prompt, replay_fraction=0.25).train()
    with pytest.raises(ValueError, match=r"replay_fraction=1\.5 is not valid"):
        config(replay_fraction=1.5)
