import pickle

import pytest
import torch
from datasets import Dataset
from helpers import chat, numbered_chats, trained_runs, trainer
from transformers import Trainer, TrainingArguments
from vocabularies import chatml_tokenizer, tiny_model, tokenizer

from trl_ext import DataCollatorForCompletionOnlyLM, MaskedDataError
from trl_ext.errors import DataWarning

RESPONSE, INSTRUCTION, END = "<|im_start|>assistant\n", "<|im_start|>user\n", "<|im_end|>"


def runs_of(collator, tok, *id_lists):
    batch = collator([{"input_ids": ids} for ids in id_lists])
    return [
        trained_runs({"input_ids": ids, "labels": labels}, tok)
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True)
    ]


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_newline_merged_into_the_marker_still_matches(as_ids):
    tok = tokenizer()
    ids = tok.apply_chat_template(chat("\nSoup?", "Good", "\nSure?", "\nYes")["messages"])["input_ids"]
    assert ids.count(271) == 3
    response, instruction = (tok.encode(marker) if as_ids else marker for marker in (RESPONSE, INSTRUCTION))
    assert runs_of(DataCollatorForCompletionOnlyLM(response, instruction, tokenizer=tok), tok, ids) == [
        [f"Good{END}", f"\n\nYes{END}"]
    ]
    assert runs_of(DataCollatorForCompletionOnlyLM(response, tokenizer=tok), tok, ids) == [[f"\n\nYes{END}"]]


@pytest.mark.parametrize("family", ["qwen", "llama", "sentencepiece"])
@pytest.mark.parametrize("as_ids", [False, True])
def test_merges_at_either_edge_and_split_characters(family, as_ids):
    tok, marker = tokenizer(family=family), "### 答え🦜:"
    collator = DataCollatorForCompletionOnlyLM(
        tok.encode(marker, add_special_tokens=False) if as_ids else marker, tokenizer=tok
    )
    rows = [tok.encode(f"Q 🙂{before}{marker} 四🙂") for before in (" ", "\n", "#", "")]
    assert [[run.strip() for run in runs] for runs in runs_of(collator, tok, *rows)] == [["四🙂"]] * 4


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_masked_by_position_when_pad_is_the_stop_token(side):
    tok = tokenizer("llama3")
    tok.pad_token, tok.padding_side = tok.eos_token, side
    padded = tok(["A: no<|eot_id|>", "A: yes it is<|eot_id|>"], padding=True)
    rows = [{name: values[index] for name, values in padded.items()} for index in range(2)]
    batch = DataCollatorForCompletionOnlyLM("A:", tokenizer=tok, ignore_index=-7)(rows)
    assert (batch["input_ids"].tolist(), batch["attention_mask"].tolist()) == (
        padded["input_ids"],
        padded["attention_mask"],
    )
    assert [tok.decode(labels[labels != -7]) for labels in batch["labels"]] == [" no<|eot_id|>", " yes it is<|eot_id|>"]


def test_padding_free_flattens_and_restarts_positions():
    tok = chatml_tokenizer()
    batch = pickle.loads(pickle.dumps(DataCollatorForCompletionOnlyLM(":", tokenizer=tok, padding_free=True)))(
        [tok.encode("x:y"), tok.encode(":z")]
    )
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
    assert (batch["labels"] != -100).tolist() == [[False, False, True, False, True]]


def test_alone_with_the_transformers_trainer_it_trains_and_reports_unmatched_rows():
    tok = chatml_tokenizer()
    collator = DataCollatorForCompletionOnlyLM("A:", tokenizer=tok)
    rows = Dataset.from_dict(dict(tok(["Q: 1 A: 2", "Q: 3 A: 4", "no marker here"])))
    args = TrainingArguments("out", use_cpu=True, num_train_epochs=1, report_to="none", save_strategy="no")
    with pytest.warns(DataWarning, match="1 of this batch's 3 rows.*no marker here"):
        loss = Trainer(tiny_model(tok), args, collator, rows).train().training_loss
    assert loss > 0 and collator.unmatched_rows == 1


def test_alone_it_stops_a_run_in_which_nothing_matches():
    collator = DataCollatorForCompletionOnlyLM("A:", tokenizer=chatml_tokenizer())
    with pytest.raises(MaskedDataError, match="last 256 rows"):
        for _ in range(32):
            collator([[50, 51]] * 8)


@pytest.mark.parametrize("tokenized", [False, True])
def test_our_trainer_applies_it_before_packing(tokenized):
    tok, rows = chatml_tokenizer(), numbered_chats(6)
    if tokenized:
        rows = [{"input_ids": tok.apply_chat_template(row["messages"])["input_ids"]} for row in rows]
    given = {"data_collator": DataCollatorForCompletionOnlyLM(RESPONSE, INSTRUCTION, tokenizer=tok)}
    expected = trainer(numbered_chats(6), packing=True, assistant_only_loss=True).train_dataset[:]
    assert trainer(rows, tok, given=given, packing=True).train_dataset[:] == expected


def test_our_trainer_takes_it_with_a_formatting_func():
    tok = chatml_tokenizer()
    given = {
        "data_collator": DataCollatorForCompletionOnlyLM("A:", tokenizer=tok),
        "formatting_func": lambda row: f"{row['prompt']} A:{row['completion']}",
    }
    assert trained_runs(trainer([{"prompt": "1", "completion": "2"}], tok, given=given).train_dataset[0], tok) == [
        f"2{END}"
    ]


def test_contradictory_markers_are_refused():
    tok = chatml_tokenizer()
    with pytest.raises(ValueError, match="different markers"):
        trainer(
            numbered_chats(1),
            tok,
            given={"data_collator": DataCollatorForCompletionOnlyLM("A:", tokenizer=tok)},
            response_template="B:",
        )
    with pytest.raises(ValueError, match="mlm=False"):
        DataCollatorForCompletionOnlyLM("A:", tokenizer=tok, mlm=True)


def test_masked_labels_are_not_blamed_on_the_marker():
    tokenizer = chatml_tokenizer()
    collator, ids = DataCollatorForCompletionOnlyLM(":", tokenizer=tokenizer), tokenizer.encode("x:y")
    with pytest.raises(MaskedDataError, match="the labels are masked in the input") as raised:
        collator([{"input_ids": ids, "labels": [-100] * 3}] * 256)
    assert (list(raised.value.report.dropped), collator.unmatched_rows) == (["labels_masked"], 0)


def test_rows_of_any_kind_and_keys_share_a_batch():
    tokenizer = chatml_tokenizer()
    ids = tokenizer.encode("x:yz")
    rows = [
        torch.tensor(ids),
        {"input_ids": ids, "assistant_masks": [False, False, False, True], "labels": None},
        {"input_ids": []},
    ]
    labels = DataCollatorForCompletionOnlyLM(":", tokenizer=tokenizer)(rows)["labels"]
    assert [tokenizer.decode(row[row != -100]) for row in labels] == ["yz", "z", ""] and labels.dtype == torch.int64


def test_masks_reach_it_when_preparation_is_skipped():
    tokenizer = chatml_tokenizer()
    rows = [{"input_ids": tokenizer.encode("x:yz"), "assistant_masks": [0, 0, 0, 1]}]
    given = {"data_collator": DataCollatorForCompletionOnlyLM(":", tokenizer=tokenizer)}
    built = trainer(rows, given=given, dataset_kwargs={"skip_prepare_dataset": True})
    labels = next(iter(built.get_train_dataloader()))["labels"]
    assert tokenizer.decode(labels[labels != -100]) == "z"
