"""Scripts as TRL's users write them, with the columns that `map` leaves over, train the rows that stock trains."""

import pytest
import trl
from datasets import Dataset
from helpers import chat, say
from vocabularies import chatml_tokenizer, tiny_model

import trl_ext

RAW = [
    {
        "instruction": f"Shorten note {n}.",
        "input": f"Mail person{n}@example.com today",
        "output": f"Mail {n}.",
        "context": f"Harbour file {n}",
        "split": "test" if n == 3 else "train",
    }
    for n in range(4)
]


def mapped(make, **columns):
    """`columns` are further ones of the raw data, each a function of the row's number."""
    rows = [row | {name: value(n) for name, value in columns.items()} for n, row in enumerate(RAW)]
    return Dataset.from_list(rows).map(make)


def as_chat(row):
    return chat(row["instruction"], row["output"])


def as_pair(row):
    return {"prompt": row["instruction"] + "\n", "completion": row["output"]}


def as_text(row):
    return {"text": f"### Task: {row['instruction']}\n### Reply: {row['output']}"}


SCRIPTS = {
    "chats from Alpaca": lambda: mapped(as_chat),
    "a redacted input": lambda: mapped(lambda row: {"prompt": "Mail [EMAIL] today\n", "completion": row["output"]}),
    "a text from a format string": lambda: mapped(as_text),
    "a text from the chat template": lambda: mapped(
        lambda row: {"text": chatml_tokenizer().apply_chat_template(as_chat(row)["messages"], tokenize=False).strip()}
    ),
    "a conversational prompt and completion": lambda: mapped(
        lambda row: {"prompt": [say("user", row["instruction"])], "completion": [say("assistant", row["output"])]}
    ),
    "a context as the answer": lambda: mapped(lambda row: chat("Write a passage.", row["context"])),
    "reasoning that is left out": lambda: mapped(as_chat, reasoning=lambda n: f"Think of {n}."),
    "reasoning beside a text prompt": lambda: mapped(as_pair, thinking=lambda n: f"Think of {n}."),
    "a history that is left out": lambda: mapped(as_chat, history=lambda n: [["Earlier?", "Yes."]]),
    "a system prompt that is left out": lambda: mapped(as_chat, system_prompt=lambda n: "Be a pirate."),
    "instructions for annotators": lambda: mapped(as_chat, instructions=lambda n: "Rate from 1 to 5."),
    "a boolean class": lambda: mapped(
        lambda row: {"prompt": row["input"] + "\n", "completion": "yes" if row["label"] else "no"},
        label=lambda n: n % 2 == 0,
    ),
    "a boolean beside chats": lambda: mapped(as_chat, label=lambda n: n % 2 == 0),
    "a class as a number beside a text": lambda: mapped(as_text, label=lambda n: n % 2),
    "a product's weight": lambda: mapped(as_pair, weight=lambda n: n * 2.5),
    "a transcript's audio": lambda: mapped(as_chat, audio=lambda n: f"clips/{n}.wav"),
    "the chosen side of preferences": lambda: mapped(
        lambda row: {"messages": row["chosen"]},
        chosen=lambda n: chat(f"Tide {n}?", "Dawn.")["messages"],
        rejected=lambda n: chat(f"Tide {n}?", "No.")["messages"],
    ),
    "a chosen text": lambda: mapped(
        lambda row: {"completion": row["chosen"]},
        prompt=lambda n: f"Tide {n}?\n",
        chosen=lambda n: "Dawn.",
        rejected=lambda n: "No.",
    ),
    "choices that are left out": lambda: mapped(as_chat, choices=lambda n: ["car", "ketch"], passage=lambda n: "Long."),
    "a column of sets": lambda: mapped(as_chat, set=lambda n: "train" if n else "test"),
    "a count of messages": lambda: mapped(as_text, messages=lambda n: n + 2),
    "ids": lambda: mapped(lambda row: {"input_ids": chatml_tokenizer().encode(as_text(row)["text"])}),
    "a shuffled part": lambda: mapped(as_chat).shuffle(1).train_test_split(1, seed=0)["train"],
}


def rows_of(library, rows, **given):
    tok = chatml_tokenizer()
    args = library.SFTConfig("out", use_cpu=True, bf16=False, report_to="none", assistant_only_loss=False)
    built = library.SFTTrainer(tiny_model(tok), args, train_dataset=rows, processing_class=tok, **given)
    # After a chat's stop token, stock also trains the newline.
    return [(row["input_ids"], row["labels"][1:-1]) for row in built.train_dataset]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_trains_stocks_rows(name):
    rows = SCRIPTS[name]()
    assert rows_of(trl_ext, rows) == rows_of(trl, rows)


def test_a_formatting_func_trains_stocks_rows():
    given = {"formatting_func": lambda row: as_text(row)["text"]}
    assert rows_of(trl_ext, Dataset.from_list(RAW), **given) == rows_of(trl, Dataset.from_list(RAW), **given)


def test_a_stream_trains_the_datasets_rows():
    rows = SCRIPTS["chats from Alpaca"]()
    tok = chatml_tokenizer()
    whole, stream = (
        trl_ext.prepare_dataset(each, tok, trl_ext.SFTConfig("out")) for each in (rows, rows.to_iterable_dataset())
    )
    assert [row["input_ids"] for row in stream.dataset] == list(whole.dataset["input_ids"])


def test_evaluate_reads_a_scripts_held_out_rows_as_it_did(model_folder):
    args = trl_ext.SFTConfig("out", max_steps=2, report_to="none")
    built = trl_ext.SFTTrainer(model_folder, args, train_dataset=mapped(as_chat), eval_dataset=mapped(as_chat))
    built.train()
    built.save_model()
    assert trl_ext.evaluate("out", samples=0).eval_loss == pytest.approx(built.evaluate()["eval_loss"], abs=1e-5)
