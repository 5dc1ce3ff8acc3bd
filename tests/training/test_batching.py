"""The examples of an unrolled chat are one row."""

import pytest
import torch
from datasets import Dataset
from helpers import chat, config, dataset, say, trainer
from vocabularies import small_tokenizer, template, tiny_model

from trl_ext import SFTTrainer, load_data, prepare_dataset
from trl_ext.cli import main
from trl_ext.training import AtTrainBegin


def tokenizer():
    tok = small_tokenizer(template("qwen3"))
    tok.eos_token = "<|im_end|>"
    return tok


def reasoning_chat(number, answers):
    messages = [say("system", f"Rules {number}. " * 5)]
    for n in range(answers):
        messages += [say("user", f"Q{n}"), say("assistant", f"A{n}" * (1 + number), reasoning_content="Hm.")]
    return {"messages": messages}


CHATS = [reasoning_chat(n, answers) for n, answers in enumerate([3, 1, 2, 3])]


class Counting(SFTTrainer):
    def training_step(self, model, inputs, *args):
        self.sizes.append(len(inputs["input_ids"]))
        return super().training_step(model, inputs, *args)


@pytest.mark.parametrize("form", ["dataset", "stream", "prepared folder"])
def test_a_batch_of_one_holds_a_whole_chat_and_computes_its_history_once(form):
    tok, rows, tokens = tokenizer(), dataset(CHATS), []
    model, examples = tiny_model(tok, "llama"), prepare_dataset(rows, tok, config()).dataset["input_ids"]
    if form == "prepared folder":
        tok.save_pretrained("model"), model.save_pretrained("model"), rows.to_json("data.jsonl")
        assert not main(
            ["prepare", "--model_name_or_path", "model", "--dataset_name", "data.jsonl", "--output_dir", "ready"]
        )
    rows = load_data("ready") if form == "prepared folder" else rows.to_iterable_dataset() if form == "stream" else rows
    steps = {"max_steps": 4} if form == "stream" else {"num_train_epochs": 1}
    options = config(per_device_train_batch_size=1, train_sampling_strategy="sequential", **steps)
    built = Counting(model, options, train_dataset=rows, processing_class=tok, callbacks=[AtTrainBegin(tokens.clear)])
    built.sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: tokens.append(args[0].numel()))
    built.train()
    assert built.sizes == [3, 1, 2, 3] and built.data_reports["train"].steps_per_epoch in (4, None)
    assert tokens[0] <= len({tuple(ids[:n]) for ids in examples[:3] for n in range(1, len(ids))})


@pytest.mark.parametrize("options", [{}, {"share_prefixes": False}], ids=str)
def test_with_the_loss_by_example_each_chat_counts_alike(options):
    tok = tokenizer()
    model, means = tiny_model(tok, initializer_range=0.3), []
    for row in CHATS:
        losses = []
        for example in prepare_dataset(Dataset.from_list([row]), tok, config()).dataset:
            ids, labels = (torch.tensor(example[name]) for name in ("input_ids", "labels"))
            each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="none")
            losses += each[labels[1:] != -100].tolist()
        means.append(sum(losses) / len(losses))
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1}
    built = trainer(CHATS, tok, model, loss_reduction="example", **sizes, **options)
    assert built.train().training_loss == pytest.approx(sum(means) / 4, abs=1e-4)


def test_plain_chats_stay_one_example_a_row():
    built = trainer([chat("Q", "A", "R", "B")] * 4, per_device_train_batch_size=2)
    assert [len(batch["input_ids"]) for batch in built.get_train_dataloader()] == [2, 2]
