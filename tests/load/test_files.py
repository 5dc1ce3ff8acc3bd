import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict
from helpers import TIDE, call, chat, prepare, say, trained, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import chatml_tokenizer, tokenizer

from trl_ext import DataError, load_data
from trl_ext.core import storage
from trl_ext.core.values import MAX_ROW_CHARACTERS
from trl_ext.errors import DataWarning

PAIRS = [("Café, or “tea”?", "007"), ("Two\nlines; one\tcell", "NA"), ("Price", "1.50"), ("When", "2024-01-02")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [chat(*pair) for pair in PAIRS]


def as_csv(rows, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def load(name, content, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_data(name, **options)


CSV, JSONL, ARRAY = as_csv(PAIRS), as_jsonl(ROWS), json.dumps(ROWS, indent=2, ensure_ascii=False)
FORMS = {
    "clean.csv": CSV,
    "clean.tsv": as_csv(PAIRS, delimiter="\t"),
    "clean.jsonl": JSONL,
    "array.json": ARRAY,
    "one line.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": [1, {"data": 2}], "data": ROWS}, indent=1),
    "wrapped with a description.json": json.dumps({"text": "About this set", "data": ROWS}),
    "wrapped on one line.json": json.dumps({"data": ROWS}),
    "lines named.json": JSONL,
    "array named.jsonl": ARRAY,
    "indented objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "UPPER.CSV": CSV,
    **{f"bom.{kind}": text.encode("utf-8-sig") for kind, text in (("csv", CSV), ("jsonl", JSONL), ("json", ARRAY))},
    **{f"crlf.{kind}": text.replace("\n", "\r\n") for kind, text in (("csv", CSV), ("jsonl", JSONL), ("json", ARRAY))},
    **{f"utf16.{kind}": text.encode("utf-16") for kind, text in (("csv", CSV), ("jsonl", JSONL), ("json", ARRAY))},
    "blank lines.jsonl": "\n" + JSONL.replace("}\n", "}\n \n"),
    "empty rows.csv": "\n" + as_csv([("", ""), *PAIRS[:2], (), *PAIRS[2:], ("", "")]),
    "header case.csv": as_csv(PAIRS, (" Question ", "ANSWER")),
    "trailing separators.csv": as_csv([(*pair, "") for pair in PAIRS], ("question", "answer", "")),
    "key case.jsonl": JSONL.replace('"question"', '"Question "'),
    "numbers.jsonl": JSONL.replace('"1.50"', "1.50"),
}
GUESSED = {
    "ansi.csv": (CSV.encode("cp1252"), "windows-1252"),
    "ansi.jsonl": (JSONL.encode("cp1252"), "windows-1252"),
    "utf16 without bom.csv": (CSV.encode("utf-16-le"), "utf-16-le"),
    "semicolons.csv": (as_csv(PAIRS, delimiter=";"), "separator ';'"),
    "tabs.csv": (as_csv(PAIRS, delimiter="\t"), r"separator '\\t'"),
    "title.csv": ("Support questions, 2024\n,\n" + CSV, "line 3 for the header"),
}


@pytest.mark.filterwarnings("error::trl_ext.errors.DataWarning")
@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_result(name):
    assert list(load(name, FORMS[name])) == EXPECTED


@pytest.mark.parametrize("name", GUESSED)
def test_a_guess_gives_the_clean_result_and_is_stated(name):
    with pytest.warns(DataWarning, match=GUESSED[name][1]):
        assert list(load(name, GUESSED[name][0])) == EXPECTED


@pytest.mark.parametrize(
    ("pair", "encoding"),
    [
        (("안녕?", "네"), "cp949"),
        (("你好?", "是的"), "gbk"),
        (("元気?", "はい"), "shift_jis"),
        (("Как?", "Да"), "cp1251"),
        (("Привет, как дела?", "Хорошо"), "cp1251"),
        (("Cześć", "Dziękuję bardzo"), "cp1250"),
        (("Größe?", "Übergröße"), "cp1252"),
        (("Preço?", "São João"), "cp1252"),
        (("Vapur ne zaman kalkıyor?", "Sabah altıda kalkıyor ve öğleden sonra dönüyor."), "cp1254"),
        (("Kiedy odpływa prom?", "Prom odpływa o szóstej rano i wraca późnym wieczorem."), "iso8859_2"),
        (("Mikor indul a komp?", "Az első komp hétfőn reggel indul és késő este tér vissza."), "cp1250"),
        (("Quand part le ferry ?", "Il part à six heures et revient très tôt, même en été."), "mac_roman"),
        (("Cost?", "A ticket costs 5 € – that’s all."), "cp1252"),
        (("Ora?", "è"), "cp1252"),
        (("£5", "½ cup, x²"), "cp1252"),
    ],
)
def test_a_short_file_in_a_legacy_encoding_is_guessed_with_a_warning(pair, encoding):
    with pytest.warns(DataWarning, match="guessed the encoding"):
        assert list(load("a.csv", as_csv([pair]).encode(encoding))) == [chat(*pair)]


@pytest.mark.filterwarnings("error::trl_ext.errors.DataWarning")
def test_a_named_encoding_is_no_guess_and_ascii_is_never_taken_for_an_escaped_one():
    assert list(load("a.csv", as_csv([("Q", "Да")]).encode("cp866"), encoding="cp866")) == [chat("Q", "Да")]
    assert list(load("a.csv", as_csv([("~{ab~}", "+AGE-")]))) == [chat("~{ab~}", "+AGE-")]


def test_a_byte_order_mark_outweighs_stray_bytes():
    assert list(load("a.csv", b"\xef\xbb\xbftext\nok\nb\xe9d\xe9\n", on_bad_rows="drop")) == [{"text": "ok"}]


def test_an_accent_far_into_a_file_decides_its_encoding():
    assert load("a.csv", as_csv([("Q", "A" * 1000)] * 2500 + [("Café?", "Oui")]).encode("cp1252"))[-1] == chat(
        "Café?", "Oui"
    )


def test_parquet_saved_folders_globs_and_lists():
    Path("parts").mkdir()
    pq.write_table(pa.Table.from_pylist(ROWS[:2]), "parts/a.parquet")
    write_jsonl("parts/b.jsonl", ROWS[2:])
    Path("parts/README.txt").write_text("Not data.")
    for path in ("parts", "parts/*", [Path("parts/a.parquet"), "parts/b.jsonl"]):
        assert list(load_data(path)) == EXPECTED
    DatasetDict(train=Dataset.from_list(EXPECTED), test=Dataset.from_list(EXPECTED[:1])).save_to_disk("saved")
    assert [list(load_data("saved")), list(load_data("saved", split="test"))] == [EXPECTED, EXPECTED[:1]]


def test_plain_text_is_one_document():
    assert list(load("a.txt", "One\r\n\r\nTwo\r\n")) == [{"text": "One\n\nTwo\n"}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "system": "S"},
            chat("Q", "A", system="S"),
        ),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "ignored"}, chat("Q\n\nI", "A")),
        ({"instruction": "Q", "input": "", "output": "A", "history": [["1", "2"]]}, chat("1", "2", "Q", "A")),
        ({"prompt": "Q", "completion": 7, "id": 1}, {"prompt": "Q", "completion": "7", "id": 1}),
        (chat("Q", "A") | {"prompt": "Q"}, chat("Q", "A") | {"prompt": "Q"}),
        ({"text": "T"}, {"text": "T"}),
        ({"input_ids": [1, 2], "labels": [-100, 2]}, {"input_ids": [1, 2], "labels": [-100, 2]}),
    ],
)
def test_shapes_are_recognised_by_their_columns(row, expected):
    assert list(load("a.jsonl", as_jsonl([row]))) == [expected]


def test_other_column_names_are_mapped():
    content = as_csv([(*pair, "x") for pair in PAIRS], ("Query", "Reply", "answer"), delimiter=";")
    assert list(load("a.csv", content, columns={"query": "question", "Reply": "answer"})) == EXPECTED


def test_messages_as_json_in_a_cell():
    assert list(load("a.csv", as_csv([[json.dumps(row["messages"])] for row in EXPECTED], ["messages"]))) == EXPECTED


def test_a_late_key_and_extra_columns_of_mixed_types_do_no_harm():
    rows = [chat("Q", "A") | {"id": [1, "a", {"b": 0.3}, [2**70]][n % 4]} for n in range(3000)] + [
        chat("Q", "A") | {"tools": [TIDE]}
    ]
    loaded = load("a.jsonl", as_jsonl(rows))
    assert (loaded[-1]["tools"], loaded[0]["tools"], loaded[:4]["id"]) == ([TIDE], None, [1, "a", {"b": 0.3}, [2**70]])


def test_values_reach_the_text_as_typed():
    rows = [
        {
            "messages": [
                say("user", [{"type": "text", "text": "Q"}]),
                say("assistant", "007"),
                say("user", "Q"),
                say("assistant", '{"a":1.50}'),
            ]
        },
        {
            "messages": [
                say("user", "Q"),
                say("assistant", "", tool_calls=[call({"eps": 1e-12, "n": 100, "on": "2024-01-02", "x": None})]),
            ]
        },
        {"messages": [say("user", "Q"), say("assistant", "", tool_calls=[call({"n": 1.5, "eps": "small"})])]},
    ]
    loaded = load("a.jsonl", as_jsonl(rows))
    assert list(loaded) == rows
    first, second, _ = trained(loaded, tokenizer(), assistant_only_loss=True)
    assert first == ["007<|im_end|>", '{"a":1.50}<|im_end|>']
    assert '{"eps": 1e-12, "n": 100, "on": "2024-01-02", "x": null}' in second[0]


typed = st.sampled_from(
    ["007", "NA", "null", "1.50", "1e5", "TRUE", "2024-01-02", '"', "[1]", "=A1", " x ", "a,b;c\td", "a\rb", "a\r\nb"]
)
texts = st.one_of(typed, st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip))


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "tsv", "parquet", "jsonl.gz", "saved"])
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=5))
def test_random_rows_come_back_the_same(tmp_path_factory, kind, pairs):
    rows, path = [{"prompt": a, "completion": b} for a, b in pairs], tmp_path_factory.mktemp("rows") / f"a.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "saved":
        Dataset.from_list(rows).save_to_disk(path)
    elif kind.endswith("sv"):
        path.write_bytes(
            as_csv(pairs, ("prompt", "completion"), delimiter=",\t"[kind == "tsv"], quoting=csv.QUOTE_ALL).encode()
        )
    else:
        content = (json.dumps(rows) if kind == "json" else as_jsonl(rows)).encode()
        path.write_bytes(gzip.compress(content) if kind.endswith("gz") else content)
    assert list(load_data(path)) == rows


GOOD_LINE = json.dumps(ROWS[2]) + "\n"
BAD_ROWS = {
    "cut.jsonl": (GOOD_LINE + "\n" + GOOD_LINE[:20], ":3: .*cut off"),
    "cut first.jsonl": (GOOD_LINE[:20] + "\n" + GOOD_LINE, ":1: .*cut off"),
    "null.jsonl": (GOOD_LINE + '{"question": "Q", "answer": null}', ":2: 'answer' is null"),
    "null.json": (f'[\n{GOOD_LINE},\n\n{{"question": "Q"}}]', ":5: 'answer' is null or missing"),
    "list.jsonl": (GOOD_LINE + "[1]", ":2: a row must be a JSON object"),
    "deep.jsonl": (
        GOOD_LINE + '{"question": "Q", "answer": "A", "x": ' + "[" * 200 + "]" * 200 + "}",
        ":2: .*nested more than 100",
    ),
    "very deep.jsonl": (GOOD_LINE + '{"a":' * 1_000_000, ":2: .*nested"),
    "surrogate.jsonl": (GOOD_LINE + '{"question": "Q", "answer": "\\ud83d"}', ":2: .*not valid Unicode"),
    "byte.jsonl": (
        '{"question": "Price", "answer": "1.50", "x": "éé"}\n'.encode() + b'{"question": "\xff", "answer": "A"}',
        ":2: .*not valid Unicode",
    ),
    "more.csv": ('question,answer\n"Price",1.50\nQ,Well, yes\n', ":3: the row has 3 cells and the header has 2"),
    "fewer.csv": ("question,answer\nPrice,1.50\nQ", ":3: the row is cut off"),
    "quote.csv": ('question,answer\nPrice,1.50\nQ,"Well', ":3: a quote opens here"),
    "empty cell.csv": ("question,answer\nPrice,1.50\nQ,\n", ":3: 'answer' is null"),
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_is_named_by_file_and_line_or_skipped_and_counted(name):
    content, words = BAD_ROWS[name]
    with pytest.raises(DataError, match=name + words):
        load(name, content)
    loaded = load(name, content, on_bad_rows="drop")
    report = prepare(loaded, chatml_tokenizer()).report
    assert list(loaded["messages"]) == [EXPECTED[2]["messages"]]
    assert (report.rows_in, report.rows_kept, report.dropped["bad_row"].places) == (2, 1, [name + words[:2]])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", "\n", "a.jsonl is empty"),
        ("a.csv", "question,answer\n", "a.csv is empty"),
        ("a.json", "[]", "a.json is empty"),
        ("a.txt", "", "a.txt is empty"),
        ("a.json", ARRAY[:90], r"a.json:\d+: .*cut off"),
        ("a.csv", "Query;Reply\nQ;A\n", r"unknown columns \['Query', 'Reply'\]"),
        ("a.jsonl", '{"q": 1}', r"a.jsonl:1: unknown columns \['q'\]"),
        ("a.csv", "question,answer,Answer\nQ,A,B\n", r"repeats \['answer'\]"),
        ("a.csv", 'question,answer\nQ,"Well\nQ,A\nQ,A\n', "a.csv:2: a quote opens here"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "can't be read"),
        ("a.parquet", "PAR1", "can't be read"),
        ("a.xls", "PK", "unknown format"),
        ("a.xlsx", "PK", "can't be read as a workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_broken_file_is_an_error_whatever_on_bad_rows_says(name, content, words):
    with pytest.raises(DataError, match=words):
        load(name, content, on_bad_rows="drop")


def test_a_missing_path():
    with pytest.raises(DataError, match="nothing.jsonl does not exist"):
        load_data("nothing.jsonl")


def test_a_huge_row_is_refused_and_the_next_is_read():
    content = '{"text": "a"}\n{"text": "' + "x" * MAX_ROW_CHARACTERS + '"}\n{"text": "b"}\n'
    with pytest.raises(DataError, match="a.jsonl:2: the row is larger than 64 MiB"):
        load("a.jsonl", content)
    assert list(load_data("a.jsonl", on_bad_rows="drop")["text"]) == ["a", "b"]


def test_data_over_the_memory_budget_is_mapped_from_disk_with_the_same_result(monkeypatch):
    rows = [chat(f"Q{n}", "A") | {"tools": [TIDE]} for n in range(30)]
    expected = prepare(rows, chatml_tokenizer(), packing=True).dataset[:]
    monkeypatch.setattr(storage, "MEMORY_BUDGET_BYTES", 100)
    loaded = load("a.jsonl", as_jsonl(rows))
    assert loaded.cache_files and list(loaded) == rows
    assert prepare(rows, chatml_tokenizer(), packing=True).dataset[:] == expected


def test_a_later_error_names_the_line_too():
    loaded = load("a.jsonl", "\n\n" + as_jsonl([chat("Q", "A"), {"messages": [say("narrator", "N")]}]))
    with pytest.raises(DataError, match=r"train row 1 \(a.jsonl:4\): .*narrator"):
        prepare(loaded, chatml_tokenizer())


def test_a_filtered_dataset_names_no_wrong_line():
    loaded = load("a.jsonl", as_jsonl([chat("Q", "A"), {"messages": [say("narrator", "N")]}]))
    with pytest.raises(DataError, match="train row 0: "):
        prepare(loaded.filter(lambda row: len(row["messages"]) == 1), chatml_tokenizer())


@pytest.mark.parametrize("later", [chat("Q", "A"), ROWS[0]])
def test_a_later_row_of_another_shape_is_not_read_as_the_first_rows(later):
    content = as_jsonl([{"text": "T"}, {"text": "T", "messages": None}, {"text": "Title"} | later])
    with pytest.raises(DataError, match="a.jsonl:3: it has the columns of .* the first row those of text"):
        load("a.jsonl", content)


def test_a_column_that_appears_late_is_listed_as_unused():
    loaded = load("a.jsonl", as_jsonl([ROWS[0], ROWS[1] | {"remark": "C"}]))
    assert "a.jsonl is read as question/answer; not trained on: ['remark']." in (
        prepare(loaded, chatml_tokenizer()).report.notes
    )


def test_a_misspelt_column_mapping_is_an_error_though_another_shape_fits():
    with pytest.raises(DataError, match=r"names \['replly'\].*'Reply'"):
        load("a.csv", "Query,Reply,text\nQ,A,T\n", columns={"Query": "question", "Replly": "answer"})


def test_columns_that_differ_in_case_are_not_merged_beside_a_mapping():
    with pytest.raises(DataError, match="a.jsonl:1: two of the columns"):
        load("a.jsonl", '{"q": "Q", "answer": "A", "Answer": "B"}', columns={"q": "question"})


def test_a_saved_folders_columns_are_found_in_any_case():
    Dataset.from_list([{"Query": "Q", "Answer": "A"}]).save_to_disk("saved")
    loaded = load_data("saved", columns={"query": "question"})
    assert trained(loaded, chatml_tokenizer(), assistant_only_loss=True) == [["A<|im_end|>"]]


def test_a_cell_named_like_a_column_is_no_header():
    with pytest.raises(DataError, match=r"unknown columns \['category', 'body'\]"):
        load("a.csv", "category,body\nimage,foo\ntext,hello\ntext,again\n")


def test_a_prompt_and_a_completion_as_json_cells_are_a_conversation_and_one_alone_is_text():
    asked, answered = [say("user", "Q")], [say("assistant", "A")]
    rows = [(json.dumps(asked), json.dumps(answered)), (json.dumps(asked), "[1]")]
    both, one = (load("a.csv", as_csv([row], ("prompt", "completion")))[0] for row in rows)
    assert both == {"prompt": asked, "completion": answered}
    assert one == {"prompt": json.dumps(asked), "completion": "[1]"}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("data", [[], [{"text": "T"}]])
def test_a_row_with_a_key_named_data_is_no_wrapper(data, indent):
    assert load("a.json", json.dumps(ROWS[0] | {"data": data}, indent=indent))[0]["messages"] == EXPECTED[0]["messages"]


def test_columns_that_a_format_hides_are_not_trained():
    rows = Dataset.from_list([chat("Q", "A") | {"text": "T"}]).with_format(None, columns=["text"])
    assert trained(rows, chatml_tokenizer()) == [["T<|im_end|>"]]


def test_a_mapping_decides_the_shape_of_a_saved_folder():
    Dataset.from_list([{"Query": "Q", "Reply": "A", "text": "T", "prompt": "P", "completion": "C"}]).save_to_disk("a")
    loaded = load_data("a", columns={"Query": "question", "Reply": "answer"})
    assert trained(loaded, chatml_tokenizer()) == trained([chat("Q", "A")], chatml_tokenizer())


def test_a_folders_other_files_are_named_and_those_that_may_hold_rows_are_refused():
    Path("set").mkdir()
    write_jsonl("set/a.jsonl", ROWS)
    for name in ("b.pdf", "a.xls"):
        Path("set", name).write_text("PK")
    with pytest.warns(DataWarning, match="Not read.*a.xls, set/b.pdf"):
        assert "b.pdf" in prepare(load_data("set"), chatml_tokenizer()).report.notes[-1]
    for name, words in (("c.xlsx", "c.xlsx can't be read"), ("d.jsonl.zst", "d.jsonl.zst may contain rows")):
        Path("set", name).write_text("PK")
        with pytest.raises(DataError, match=words):
            load_data("set")


def test_a_title_with_a_comma_above_a_single_column():
    assert list(load("a.csv", "Notes, March\ntext\nhello\n")) == [{"text": "hello"}]
