"""What a CSV writer or a corpus ordinarily holds is read: line breaks in cells, and blank lines of text."""

import csv
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
from helpers import chat, prepare, trained, write_jsonl
from vocabularies import chatml_tokenizer

from trl_ext import DataError, MaskedDataError, load_data
from trl_ext.errors import DataWarning

CELLS = [
    "My card is lost, what now?\n",
    "My card is lost,what now?\n",
    "\nMy card is lost,what now?",
    "\nLost, stolen,or both?\n\n",
    "Hello, my card is lost.\nWhat now?",
    "Hello, I paid 1,200.\nWhere is it, please?",
]
LINES = ["", " = Tides = \n", "", " The tide turns twice a day . \n", ""]


@pytest.mark.parametrize("cell", CELLS)
def test_a_cell_with_commas_and_line_breaks_comes_back_from_pythons_writer(cell):
    headers = [["text", "id"], ["id", "text"], ["id", "text", "note"], ["text", "id", "note"]]
    for header, ending in product(headers, ["\r\n", "\n"]):
        rows = [{name: text if name == "text" else "7" for name in header} for text in ("Hi", cell, "Bye")]
        with open("a.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, header, lineterminator=ending)
            writer.writeheader()
            writer.writerows(rows)
        assert list(load_data("a.csv")) == rows


@pytest.mark.parametrize("rows", ['Q1,A\nQ2,"\nQ3,"\n', 'Q,A1\n",A2\n",A3\n', '"Hamlet,A1\nIt is 5",A2\n'])
def test_ditto_marks_and_stray_quotes_that_join_two_rows_are_still_refused(rows):
    Path("a.csv").write_text(f"question,answer\n{rows}")
    with pytest.raises(DataError, match="each of these lines looks like a row"):
        load_data("a.csv")


@pytest.mark.parametrize("from_file", [False, True])
def test_blank_lines_of_a_corpus_are_dropped_and_counted_but_not_as_masked(from_file):
    rows = [{"text": line} for line in LINES]
    rows = load_data(write_jsonl("a.jsonl", rows)) if from_file else rows
    report = prepare(rows, chatml_tokenizer()).report
    assert (report.rows_kept, report.rows_masked, report.dropped["empty"].rows) == (2, 0, [0, 2, 4])
    assert trained(rows, chatml_tokenizer()) == trained([{"text": LINES[1]}, {"text": LINES[3]}], chatml_tokenizer())


def test_a_corpus_of_only_blank_lines_is_refused():
    with pytest.raises(MaskedDataError, match="None of the 2 train examples is left"):
        prepare([{"text": ""}] * 2, chatml_tokenizer())


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_tables_rows_without_text_are_skipped_as_its_empty_rows_are(name):
    frame = pd.DataFrame({"id": range(5), "Text": LINES})
    (frame.to_csv if name == "a.csv" else frame.to_excel)(name, index=False)
    with pytest.warns(DataWarning, match="skipped 3 rows whose text is empty, first on line 2"):
        assert list(load_data(name)["text"]) == [LINES[1], LINES[3]]


def test_an_empty_conversation_in_a_table_is_still_a_bad_row():
    pd.DataFrame({"id": [1, 2], "messages": [chat("Q", "A")["messages"], None]}).to_csv("a.csv", index=False)
    with pytest.raises(DataError, match="a.csv:3: 'messages' is null"):
        load_data("a.csv")
