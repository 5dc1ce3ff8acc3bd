import pickle

import pytest
from datasets import Dataset
from helpers import chat, numbered_chats, trained_runs, trainer
from transformers import Trainer, TrainingArguments
from vocabularies import chatml_tokenizer, tiny_model, tokenizer

from trl_ext import DataCollatorForCompletionOnlyLM, MaskedDataError
from trl_ext.errors import DataWarning

RESPONSE, INSTRUCTION, END = "<|im_start|>assistant\n", "<|im_start|>user\n", "<|im_end|>"


def runs_of(collator, own, *id_lists):
    batch = collator([{"input_ids": ids} for ids in id_lists])
    return [
        trained_runs({"input_ids": ids, "labels": labels}, own)
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True)
    ]


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_newline_merged_into_the_marker_still_matches(as_ids):
    own = tokenizer()
    ids = own.apply_chat_template(chat("\nSoup?", "Good", "\nSure?", "\nYes")["messages"])["input_ids"]
    assert ids.count(271) == 3
    response, instruction = (own.encode(marker) if as_ids else marker for marker in (RESPONSE, INSTRUCTION))
    assert runs_of(DataCollatorForCompletionOnlyLM(response, instruction, tokenizer=own), own, ids) == [
        [f"Good{END}", f"\n\nYes{END}"]
    ]
    assert runs_of(DataCollatorForCompletionOnlyLM(response, tokenizer=own), own, ids) == [[f"\n\nYes{END}"]]


@pytest.mark.parametrize("family", ["qwen", "llama", "sentencepiece"])
@pytest.mark.parametrize("as_ids", [False, True])
def test_merges_at_either_edge_and_split_characters(family, as_ids):
    own, marker = tokenizer(family=family), "### 答え🦜:"
    collator = DataCollatorForCompletionOnlyLM(
        own.encode(marker, add_special_tokens=False) if as_ids else marker, tokenizer=own
    )
    rows = [own.encode(f"Q 🙂{before}{marker} 四🙂") for before in (" ", "\n", "#", "")]
    assert [[run.strip() for run in runs] for runs in runs_of(collator, own, *rows)] == [["四🙂"]] * 4


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_masked_by_position_when_pad_is_the_stop_token(side):
    own = tokenizer("llama3")
    own.pad_token, own.padding_side = own.eos_token, side
    padded = own(["A: no<|eot_id|>", "A: yes it is<|eot_id|>"], padding=True)
    rows = [{name: values[index] for name, values in padded.items()} for index in range(2)]
    batch = DataCollatorForCompletionOnlyLM("A:", tokenizer=own, ignore_index=-7)(rows)
    assert (batch["input_ids"].tolist(), batch["attention_mask"].tolist()) == (
        padded["input_ids"],
        padded["attention_mask"],
    )
    assert [own.decode(labels[labels != -7]) for labels in batch["labels"]] == [" no<|eot_id|>", " yes it is<|eot_id|>"]


def test_padding_free_flattens_and_restarts_positions():
    own = chatml_tokenizer()
    batch = pickle.loads(pickle.dumps(DataCollatorForCompletionOnlyLM(":", tokenizer=own, padding_free=True)))(
        [own.encode("x:y"), own.encode(":z")]
    )
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
    assert (batch["labels"] != -100).tolist() == [[False, False, True, False, True]]


def test_alone_with_the_transformers_trainer_it_trains_and_reports_unmatched_rows():
    own = chatml_tokenizer()
    collator = DataCollatorForCompletionOnlyLM("A:", tokenizer=own)
    rows = Dataset.from_dict(dict(own(["Q: 1 A: 2", "Q: 3 A: 4", "no marker here"])))
    args = TrainingArguments("out", use_cpu=True, num_train_epochs=1, report_to="none", save_strategy="no")
    with pytest.warns(DataWarning, match="1 of this batch's 3 rows.*no marker here"):
        loss = Trainer(tiny_model(own), args, collator, rows).train().training_loss
    assert loss > 0 and collator.unmatched_rows == 1


def test_alone_it_stops_a_run_in_which_nothing_matches():
    collator = DataCollatorForCompletionOnlyLM("A:", tokenizer=chatml_tokenizer())
    with pytest.raises(MaskedDataError, match="last 256 rows"):
        for _ in range(32):
            collator([[50, 51]] * 8)


@pytest.mark.parametrize("tokenized", [False, True])
def test_our_trainer_applies_it_before_packing(tokenized):
    own, rows = chatml_tokenizer(), numbered_chats(6)
    if tokenized:
        rows = [{"input_ids": own.apply_chat_template(row["messages"])["input_ids"]} for row in rows]
    given = {"data_collator": DataCollatorForCompletionOnlyLM(RESPONSE, INSTRUCTION, tokenizer=own)}
    expected = trainer(numbered_chats(6), packing=True, assistant_only_loss=True).train_dataset[:]
    assert trainer(rows, own, given=given, packing=True).train_dataset[:] == expected


def test_our_trainer_takes_it_with_a_formatting_func():
    own = chatml_tokenizer()
    given = {
        "data_collator": DataCollatorForCompletionOnlyLM("A:", tokenizer=own),
        "formatting_func": lambda row: f"{row['prompt']} A:{row['completion']}",
    }
    assert trained_runs(trainer([{"prompt": "1", "completion": "2"}], own, given=given).train_dataset[0], own) == [
        f"2{END}"
    ]


def test_contradictory_markers_are_refused():
    own = chatml_tokenizer()
    with pytest.raises(ValueError, match="different markers"):
        trainer(
            numbered_chats(1),
            own,
            given={"data_collator": DataCollatorForCompletionOnlyLM("A:", tokenizer=own)},
            response_template="B:",
        )
    with pytest.raises(ValueError, match="mlm=False"):
        DataCollatorForCompletionOnlyLM("A:", tokenizer=own, mlm=True)
