import warnings

import openpyxl
import pytest
from datasets import IterableDataset
from helpers import chat, prepare, write_jsonl
from trl import DatasetMixtureConfig
from vocabularies import chatml_tokenizer

from trl_ext import DataError, load_data


@pytest.mark.parametrize("streaming", [False, True])
def test_load_data_reads_a_mixture_of_dialects_and_names_its_sources(streaming):
    write_jsonl("faq.jsonl", [{"question": f"Q{n}", "answer": "A"} for n in range(4)])
    write_jsonl("chats.jsonl", [chat("Hi", "Hello")])
    entries = [{"path": "faq.jsonl", "split": "train[:2]"}, {"path": "chats.jsonl"}]
    rows = load_data(DatasetMixtureConfig(entries, streaming=streaming))
    assert isinstance(rows, IterableDataset) == streaming
    assert [{"messages": row["messages"]} for row in rows] == [chat("Q0", "A"), chat("Q1", "A"), chat("Hi", "Hello")]
    assert {name: source.rows_in for name, source in prepare(rows, chatml_tokenizer()).report.sources.items()} == {
        "faq": 2,
        "chats": 1,
    }
    with pytest.raises(ValueError, match="set eval_fraction"):
        load_data(DatasetMixtureConfig(entries, test_split_size=0.5))


def test_a_workbook_that_is_refused_leaves_the_warning_filters_as_they_were():
    book, filters = openpyxl.Workbook(), list(warnings.filters)
    for row in (["question", "answer"], ["Q", None], ["Q", "A"]):
        book.active.append(row)
    book.save("a.xlsx")
    with pytest.raises(DataError) as kept:  # as a notebook keeps the last error
        load_data("a.xlsx")
    assert warnings.filters == filters and "row 2" in str(kept.value)
