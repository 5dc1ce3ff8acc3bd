"""Prefix sharing without a trainer."""

import pytest
import torch
from folds import sharing_rows
from peft import PromptTuningConfig, get_peft_model
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext.fold.scorer import Scorer
from trl_ext.fold.strategy import FoldOptions

BATCH = DataCollatorForLanguageModeling(0)(sharing_rows())


def new_model(architecture="llama"):
    return tiny_model(chatml_tokenizer(), architecture, initializer_range=0.1).eval()


def by_logits(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    labels = batch["labels"][:, 1:]
    logits = logits[:, -labels.shape[1] - 1 : -1]
    return -torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none"), logits.argmax(-1) == labels


def gradients(model, log_probs):
    return torch.autograd.grad(log_probs.sum(), list(model.parameters()))


def hooks_on(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.mark.parametrize("share_prefixes", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_scores_and_gradients_are_those_of_the_plain_logits(architecture, share_prefixes):
    model, plain, tokens = new_model(architecture).train(), new_model(architecture), []
    model.gradient_checkpointing_enable()
    scorer = Scorer(model, chatml_tokenizer(), FoldOptions(share_prefixes=share_prefixes))
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: tokens.append(args[0].numel()))
    scores, (log_probs, is_top1) = scorer.score(BATCH), by_logits(plain, BATCH)
    torch.testing.assert_close(tuple(scores), (log_probs, is_top1, BATCH["labels"][:, 1:] != -100))
    torch.testing.assert_close(gradients(model, scores.log_probs), gradients(plain, log_probs), rtol=1e-3, atol=1e-3)
    assert (tokens[-1] < BATCH["input_ids"].numel() / 4) == share_prefixes


def test_the_scores_of_a_prompt_tuned_model_are_those_of_the_batchs_own_tokens():
    model = get_peft_model(new_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    torch.testing.assert_close(Scorer(model, chatml_tokenizer()).score(BATCH).log_probs, by_logits(model, BATCH)[0])


@pytest.mark.parametrize("name", ["shift_labels", "score_ids"])
def test_a_forward_pass_with_targets_of_its_own_is_scored_on_those(name):
    model, plain = new_model(), new_model()
    scorer, others = Scorer(model, chatml_tokenizer()), (BATCH["input_ids"] + 1) % 200
    log_probs = plain(BATCH["input_ids"], BATCH["attention_mask"]).logits.log_softmax(-1)
    with scorer.folding(BATCH):
        output = model(**BATCH, fused_lm_head=True, **{name: others if name == "shift_labels" else others[..., None]})
    if name == "shift_labels":
        torch.testing.assert_close(output.log_probs, log_probs.gather(2, others[..., None])[..., 0])
    else:
        expected, has_label = log_probs[:, :-1].gather(2, others[:, 1:, None]), BATCH["labels"][:, 1:] != -100
        torch.testing.assert_close(output.score_log_probs[has_label], expected[has_label])


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_an_interrupt_leaves_nothing_for_the_next_batch(architecture, where):
    model, plain = new_model(architecture), new_model(architecture)
    scorer, embedding = Scorer(model, chatml_tokenizer()), model.get_input_embeddings()
    scorer.probe(packed=False)
    embedding.neftune_noise_alpha, hooks = 5, hooks_on(model)
    layer = model.model.layers[-1]
    register = layer.register_forward_pre_hook if where == "forward" else embedding.weight.register_hook
    with register(interrupt), pytest.raises(KeyboardInterrupt):
        scorer.score(BATCH).log_probs.sum().backward()
    assert embedding.neftune_noise_alpha == 5 and (hooks_on(model) == hooks or where == "backward")
    ids = torch.arange(10, 110).view(2, 50)  # no padding or shared prefix, so the hooks leave this one alone
    whole = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    for batch in (whole, BATCH):
        torch.testing.assert_close(scorer.score(batch).log_probs, by_logits(plain, batch)[0])
    assert (hooks_on(model), embedding.neftune_noise_alpha, model.config._attn_implementation) == (hooks, 5, "sdpa")
    torch.testing.assert_close(by_logits(model, whole), by_logits(plain, whole))
