"""A tiny model that can chat, and replay done the plain way: with a frozen second model."""

import copy
from functools import cache

import folds
import torch
from helpers import chat
from peft import get_peft_model
from torch.nn.functional import cross_entropy
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import SFTTrainer

THINGS = ["sun", "moon", "oak", "fox", "salt", "rain", "iron", "bee", "owl", "ice", "fig", "jam"]
FRACTION, RATE = 0.5, 0.4


@cache
def _chatting():
    tok = chatml_tokenizer()
    tok.pad_token = "<|eos|>"
    rows = [chat("Reply with only the word yes.", "Yes.")]
    rows += [chat(f"{start} {thing}?", f"Oh, {thing}.") for thing in THINGS for start in ("What is", "Why", "Is it")]
    batch = tok.apply_chat_template([row["messages"] for row in rows], padding=True, return_tensors="pt")
    model = tiny_model(tok, "llama", initializer_range=0.05)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(220):
        part = {name: values[step % 4 :: 4] for name, values in batch.items()}
        model(**part, labels=part["input_ids"].masked_fill(part["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def chatting():
    """It has learned both sides of short chats, as an instruct model has."""
    return copy.deepcopy(_chatting())


def model(name="llama"):
    """Its predictions are sharp enough for one step to move them."""
    return folds.model(name, initializer_range=0.3)


def replayed_in(trainer, step):
    return [sample for sample, _ in trainer._replayer.plan.rows_of_step(trainer._replayer.pools, step, trainer.args)]


def divergence(start, model, sample):
    """The mean KL divergence over the starting model's 32 likeliest tokens, and all others as one."""
    with torch.no_grad():
        theirs = start(input_ids=sample.ids[None]).logits[0, sample.scored - 1].softmax(-1)
    ours, likeliest = (
        model(input_ids=sample.ids[None]).logits[0, sample.scored - 1].softmax(-1),
        theirs.topk(32).indices,
    )
    p, q = (
        torch.cat([x.gather(1, likeliest), x.scatter(1, likeliest, 0).sum(1, keepdim=True)], 1) for x in (theirs, ours)
    )
    return (p * (p / q).log()).sum(1).mean()


def with_two_models(start, samples_of_steps, data_loss=None, fraction=FRACTION):
    """Plain SGD. Return each step's loss on the data, its KL divergence, and how far each weight went."""
    model, logs = copy.deepcopy(start), []
    for samples in samples_of_steps:
        loss = (data_loss or _loss_of_the_rows)(model)
        kl = sum(divergence(start, model, sample) for sample in samples) / len(samples)
        (loss + fraction / 2 * kl).backward()
        torch.optim.SGD([w for w in model.parameters() if w.requires_grad], RATE).step()
        model.zero_grad()
        logs.append((loss.item(), kl.item()))
    before = dict(start.named_parameters())
    return logs, {name: (w - before[name]).detach() for name, w in model.named_parameters() if w.requires_grad}


def _loss_of_the_rows(model):
    rows = folds.sharing_rows()
    logits = [model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows]
    return cross_entropy(torch.cat(logits), torch.tensor([label for row in rows for label in row["labels"][1:]]))


def replaying(model, kind=SFTTrainer, adapter=None, fraction=FRACTION, **options):
    """Two steps with replay. Return the run, a copy of its starting model, and the samples of each step."""
    if adapter:
        model = get_peft_model(model, adapter)
    start = copy.deepcopy(model)
    run = folds.run(kind, model, replay_fraction=fraction, learning_rate=RATE, **options)
    return run, start, [replayed_in(run.trainer, step) for step in (0, 1)]


def assert_same_as_with_two_models(run, start, samples, fraction=FRACTION):
    logs, moved = with_two_models(start, samples, fraction=fraction)
    without = with_two_models(start, samples, fraction=0)[1]
    assert max(float((moved[name] - without[name]).abs().max()) for name in moved) > 1e-3, "the KL term must matter"
    found = [(entry["loss"], entry["replay_kl"]) for entry in run.logs]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(logs), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(run.moved, moved, rtol=0, atol=1e-4)
