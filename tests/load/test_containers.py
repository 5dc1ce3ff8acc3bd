"""Tables, JSON layouts, workbooks, folders, and rows in memory."""

import datetime
import json
import re
import warnings
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import TIDE, chat, prepare, say, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import chatml_tokenizer

from trl_ext import DataError, load_data
from trl_ext.errors import DataWarning
from trl_ext.load.files import text_files

ROWS = [{"question": "Code?", "answer": "007"}, {"question": "Région?", "answer": "NA"}]
EXPECTED = [chat(*row.values()) for row in ROWS]
FRAME = pd.DataFrame(ROWS)


def load(name, content, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_data(name, **options)


def chats(dataset):
    return [{"messages": messages} for messages in dataset["messages"]]


def told(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return work(), " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ('question,answer\nCode?,007\n\ufeff"question","answer"\nRégion?,NA\n', ""),
        ("question,answer\nCode?,007\nQuestion, ANSWER\nRégion?,NA\n", ""),
        ("question,answer\nCode?,007\nanswer,question\nNA,Région?\n", "line 3 for another header"),
        ("question,answer\nCode?,007\nid,Answer,Question\n2,NA,Région?\n", "line 3 for another header"),
        ('question,answer,"Reviewer\nnotes"\nCode?,007,a\nRégion?,NA,b\n', ""),
        ("question,note,answer,Note\nCode?,a,007,b\nRégion?,c,NA,d\n", ""),
        ("question,answer,note\nCode?,007\nRégion?,NA", "missing last cells of 2 rows"),
        (",question,answer\n0,Code?,007\n1,Région?,NA\n", ""),
        ("question,,answer\nCode?,See above,007\nRégion?,,NA\n", "line 2 has text in a column without a name"),
    ],
)
def test_a_table_as_people_leave_it(content, note):
    loaded, said = told(lambda: load("a.csv", content))
    assert chats(loaded) == EXPECTED and note in said and bool(said) == bool(note)


def test_both_columns_of_an_unused_name_are_kept():
    assert load("a.csv", "text,note,note\nT,a,b\n")[0] == {"text": "T", "note": "a", "note (2)": "b"}


def test_a_title_with_a_date_above_an_id_and_a_text():
    assert list(load("a.csv", "Exported May 3, 2024\nid,text\n1,T\n")) == [{"text": "T", "id": "1"}]


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_a_cell_may_open_with_a_quotation(name, separator):
    pairs = [('"Hamlet" is by?', "Shakespeare"), ("Size?", '5" or so'), *[("Line?", '"To be"')] * (separator == "\t")]
    with pytest.warns(DataWarning, match="quotes were read as text"):
        loaded = load(name, "".join(separator.join(row) + "\n" for row in [("question", "answer"), *pairs]))
    assert list(loaded) == [chat(*pair) for pair in pairs]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("between", ["Tide?,Dawn,n", 'Tide?,""Dawn""'])
def test_stray_quotes_that_join_rows_are_refused_with_both_readings(separator, between):
    stray = f'question,answer,note\nQuote?,"Well,n\n{between}\nSize?,5",n\n'.replace(",", separator)
    with pytest.raises(DataError, match="a.csv:2: a quote .* closes on line 4.*If they are rows.*If they are one row"):
        load("a.csv", stray, on_bad_rows="drop")


@pytest.mark.parametrize("first", ["Hamlet", "Hamlet, a play"])
@pytest.mark.parametrize("later", [[], [("Q4", "two\nlines")]])
def test_stray_quotes_are_refused_whatever_else_the_file_holds_and_both_fixes_work(first, later):
    def file(rows):
        return f"question,answer\n{rows}\n" + "".join(f'{question},"{answer}"\n' for question, answer in later)

    with pytest.raises(DataError, match="a.csv:2: a quote .* closes on line 4"):
        load("a.csv", file(f'Q1,"{first}\nQ2,A2\nQ3,It is 5"'))
    as_rows = load("a.csv", file(f'Q1,"""{first}"\nQ2,A2\nQ3,"It is 5"""'))
    assert list(as_rows) == [chat(*pair) for pair in [("Q1", f'"{first}'), ("Q2", "A2"), ("Q3", 'It is 5"'), *later]]
    as_one = load("a.csv", file(f'"Q1","{first}\nQ2,A2\nQ3,It is 5"'))
    assert list(as_one) == [chat(*pair) for pair in [("Q1", f"{first}\nQ2,A2\nQ3,It is 5"), *later]]


@pytest.mark.parametrize(
    "answers",
    [
        ["Dear all\nThanks, and bye"],
        ["name,age\nAl,3\nBo,4"],
        ["Sum:\n1,000", "Two\nlines"],
        ["Roses are red,\nviolets are blue,\nand so, adieu"],
        ["def add(a, b):\n    c = max(a,b)\n    return [c,b]"],
        ["First, add.\nThat is $1,200.\n#### 1,200"],
    ],
)
def test_cells_of_several_lines_as_csv_writers_quote_them_are_one_row(answers):
    content = pd.DataFrame({"question": "Q", "answer": answers}).to_csv(index=False)
    assert told(lambda: list(load("a.csv", content))) == ([chat("Q", answer) for answer in answers], "")


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ("Q,A,\nPrice?,1,000,\n", 3),
        ("Price?,1,000,\nQ,A,N\n", 2),
        ("Hello, there,A,\n", 2),
        ("Q,A\nOpen?,Well, yes\n", 3),
        ("Open?,Well, yes\nQ,A\n", 2),
    ],
)
def test_a_row_with_one_cell_too_many_is_refused_with_both_readings(rows, line):
    with pytest.raises(DataError, match=f"a.csv:{line}: the row has . cells.*put that cell in quotes, else"):
        load("a.csv", f"question,answer,note\n{rows}")


def test_a_separator_at_the_end_of_every_row_is_no_cell():
    assert chats(load("a.csv", "question,answer,note\nCode?,007,a,\nRégion?,NA,b,\n")) == EXPECTED


@pytest.mark.parametrize(
    ("lines", "texts"),
    [
        (
            ["Well, yes", "Roses are red,", '"Quoted, too"', "a;b\tc"],
            ["Well, yes", "Roses are red,", "Quoted, too", "a;b\tc"],
        ),
        (['"Hi", she said', "1,000"], ['"Hi", she said', "1,000"]),
    ],
)
def test_a_single_column_keeps_its_commas(lines, texts):
    assert list(load("a.csv", "\n".join(["text", *lines]))["text"]) == texts


@pytest.mark.parametrize("content", ["question,answer\nprompt,completion\nQ,A\n", "id,text\ntext,source\n1,a\n"])
def test_a_row_that_may_be_a_header_is_refused_with_both_readings(content):
    with pytest.raises(DataError, match="a.csv:2: this may be a row, or the header"):
        load("a.csv", content, on_bad_rows="drop")


@pytest.mark.parametrize("content", ["type,question,answer\ntext,Why,Because\n", "type,text\ntext,Good morning\n"])
def test_the_value_text_makes_no_header(content):
    assert told(lambda: len(load("a.csv", content))) == (1, "")


def test_an_answer_may_be_the_source_code_of_a_conversation():
    code = repr(EXPECTED[0]["messages"])
    row = {"question": "Write one.", "answer": code}
    assert list(load("a.csv", pd.DataFrame([row]).to_csv())) == list(load_data([row])) == [chat("Write one.", code)]
    assert list(load_data([{"text": code}])) == [{"text": code}]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "question,answer,note\nQ,A,N\nQ,Half an ans", "a.csv:3: the row is cut off"),
        ("a.csv", 'question,answer\nQ,"He said "hi" to me"\n', "a.csv:2: text follows a closing quote"),
        ("a.csv", "text\n\"[{'role': 'user', 'content': 'Q'}]\"\n", "a.csv:2: 'text' contains a list"),
        ("a.jsonl", '{"text": "T"}\n{"text": "A", "text": "B"}\n', "a.jsonl:2: an object has the key 'text' twice"),
        (
            "a.json",
            '[\n{"messages": [{"role": "user", "content": "A", "content": "B"}]}]',
            "a.json:2: .*'content' twice",
        ),
        ("a.json", '{"data": [{"text": "A"}], "data": [{"text": "B"}]}', "a.json:1: .*'data' twice"),
        ("a.json", '[{"text": "A"}\n{"text": "B"}]', "a.json:2: not valid JSON: Expecting ','"),
        ("a.json", '{"train": [{"q": "a"}], "test": [{"text": "b"}]}', r"unknown columns \['q'\]"),
        ("a.json", '{"test": [{"text": "b"}]}', "and no 'train'"),
        ("a.jsonl", '{"question": "Q", "answer": ["A", "B"]}', "one answer, or several"),
    ],
)
def test_what_is_ambiguous_is_named(name, content, words):
    with pytest.raises(DataError, match=words):
        load(name, content)


def test_a_parquet_column_twice():
    pq.write_table(pa.table([["T"], ["a"], ["b"]], ["text", "note", "note"]), "a.parquet")
    assert load_data("a.parquet")[0] == {"text": "T", "note": "a", "note (2)": "b"}
    pq.write_table(pa.table([["A"], ["B"]], ["text", "text"]), "a.parquet")
    with pytest.raises(DataError, match=r"a.parquet: the header repeats \['text'\]"):
        load_data("a.parquet")


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_what_pandas_writes_as_json(orient):
    assert chats(load("a.json", FRAME.to_json(orient=orient))) == EXPECTED
    assert chats(load("a.json", pd.DataFrame(EXPECTED, index=[7, 3]).to_json(orient=orient, indent=1))) == EXPECTED


def test_columns_as_lists_and_nan_for_none():
    assert list(load("a.json", json.dumps(FRAME.to_dict("list")))) == EXPECTED
    assert list(load("a.json", '[{"instruction": "Q", "input": NaN, "output": "A"}]')) == [chat("Q", "A")]


def test_messages_in_a_cell_as_pandas_writes_them():
    messages = chat('It\'s "odd"\n', "}  {'a' 'b'")["messages"]
    for cell in (messages, np.array(messages)):
        assert list(load("a.csv", pd.DataFrame({"messages": [cell]}).to_csv())) == [{"messages": messages}]
    sides = {"prompt": messages[:1], "completion": messages[1:]}
    assert list(load("a.csv", pd.DataFrame([sides]).to_csv())) == [sides]
    assert list(load("a.csv", pd.DataFrame([sides | {"completion": messages[1]["content"]}]).to_csv())) == [sides]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_bare_lists_of_messages(name):
    lists = [row["messages"] for row in EXPECTED]
    for content in (json.dumps(lists), json.dumps(lists, indent=1), "\n".join(map(json.dumps, lists))):
        assert list(load(name, content)) == EXPECTED
    assert list(load(name, json.dumps(lists[0], indent=1))) == EXPECTED[:1]


def test_one_row_of_objects_is_no_table():
    asked, answered = EXPECTED[0]["messages"]
    assert list(load("a.json", json.dumps({"prompt": asked, "completion": answered}))) == [
        {"prompt": [asked], "completion": [answered]}
    ]


@pytest.mark.parametrize("keys", [("system", "tools", "data", "about"), ("about", "data", "tools", "system")])
def test_what_stands_beside_a_json_files_rows_reaches_each_row_or_is_named(keys):
    rows = [ROWS[0], ROWS[1] | {"system": "Its own."}]
    parts = {"system": "Be brief.", "tools": [TIDE], "data": rows, "about": "Ferries"}
    loaded = load("a.json", json.dumps({key: parts[key] for key in keys}))
    systems = ("Be brief.", "Its own.")
    assert chats(loaded) == [chat(*row.values(), system=system) for row, system in zip(ROWS, systems, strict=True)]
    assert list(loaded["tools"]) == [[TIDE]] * 2
    assert "a.json: beside the rows, and not trained on: ['about']." in loaded.origin.notes


def test_each_of_several_objects_has_its_own_system_prompt():
    objects = [json.dumps({"data": [row], "system": f"S{n}"}, indent=1) for n, row in enumerate(ROWS)]
    assert [row["messages"][0]["content"] for row in load("a.json", "\n".join(objects))] == ["S0", "S1"]


def test_named_splits_in_one_file():
    content = json.dumps({"version": 2, "train": ROWS[:1], "test": ROWS[1:]})
    assert list(load("a.json", content)) == EXPECTED[:1]
    assert list(load_data("a.json", split="test")) == EXPECTED[1:]
    assert list(load_data("a.json", split="all")) == EXPECTED
    with pytest.raises(DataError, match=r"has the splits \['train', 'test'\] and no 'dev'"):
        load_data("a.json", split="dev")


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a é"\\\n]}🙂'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@given(st.lists(json_values, min_size=1, max_size=4), st.integers(1, 60), st.sampled_from([None, 1]))
def test_an_array_is_the_same_wherever_its_blocks_end(tmp_path_factory, values, block, indent):
    rows, path = [{"text": "T", "x": {"v": value}} for value in values], tmp_path_factory.mktemp("array") / "a.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_BLOCK", block)
        assert list(load(path, json.dumps({"n": 12.5, "data": rows}, indent=indent))) == rows


PLAIN_LINES = [
    '{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "é"}], "id": 1}',
    '{"messages": [{"content": "Q", "role": "human"}]}',
    '{"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "ok": true}',
    '{"Instruction": "Q", "input": "I", "output": "A", "id": "a"}',
    '{"question": "Q", "answer": "A"}',
    '{"prompt": "Q", "completion": "A"}',
    '{"text": "Q"}',
]
EDITS = [('"Q"', new) for new in ("1.50", "null", '""', '"2024-01-02"', '"\\udc00"', '"\\ud83d"', '["Q"]', "NaN")]
EDITS += [('"Q"', "\"[{'role': 'user', 'content': 'Q'}]\""), ('"I"', '""'), ('"I"', "null"), ('"Q"', '"Q", "x": 1')]
EDITS += [(": 1}", new) for new in (": 1.0}", ': "1"}', ": null}", f": {2**63}}}", ': 1, "id": 2}')]
EDITS += [('"user"', '"narrator"'), ('"gpt"', '"function_call"'), ('"Q"}', '"Q", "content": "R"}'), ("true", "1")]
EDITS += [('"Q"}', '"Q"} {"text": "R"}'), ('[{"content": "Q", "role": "human"}]', "[]"), ("}", "},"), ("", "")]


@pytest.mark.parametrize("line", PLAIN_LINES)
def test_a_block_read_by_arrow_gives_what_its_rows_give_one_by_one(line):
    def read(indent, odd):
        loaded = load("a.jsonl", "".join(f"{indent}{text}\n" for text in [*[line] * 12, odd, line]), on_bad_rows="drop")
        return loaded.features, list(loaded), loaded.origin.line_of_row.tolist(), loaded.origin.notes

    for odd in {line.replace(old, new, 1) for old, new in EDITS}:
        assert repr(read("", odd)) == repr(read(" ", odd)), odd  # Arrow gets no line that starts with a space


def test_rows_in_memory():
    assert list(load_data(ROWS)) == list(load_data(FRAME)) == list(load_data(iter(ROWS))) == EXPECTED
    assert list(load_data(FRAME.set_index("question"))) == EXPECTED
    assert list(load_data([row["messages"] for row in EXPECTED])) == EXPECTED
    frame = pd.DataFrame({"messages": [np.array(row["messages"]) for row in EXPECTED], "n": pd.array([1, None])})
    assert list(load_data(frame)) == [EXPECTED[0] | {"n": 1}, EXPECTED[1] | {"n": None}]
    assert list(load_data(pd.DataFrame({"Q": ["Q"], "answer": [7], "x": [0.5]}), columns={"Q": "question"})) == [
        chat("Q", "7") | {"x": 0.5}
    ]


def test_rows_in_memory_are_left_as_they_were_and_named_by_number():
    rows = [{"messages": [say("user", "Q"), say("assistant", 7)]}, {"messages": None}]
    with pytest.raises(DataError, match="the list row 1: 'messages' is null"):
        load_data(rows)
    assert rows[0]["messages"][1]["content"] == 7
    with pytest.raises(TypeError, match="not dict"):
        load_data(ROWS[0])


def workbook(name, merged=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append([cell[0] if isinstance(cell, tuple) else cell for cell in row])
            for column, cell in enumerate(row, start=1):
                if isinstance(cell, tuple):
                    sheet.cell(sheet.max_row, column).number_format = cell[1]
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(name)
    return name


def test_a_workbooks_cells_are_as_they_were_typed():
    typed = {"007": "007", "NA": "NA", "008": (8, "000"), "1.50": (1.5, "0.00"), "42": 42, "0.3": 0.1 + 0.2}
    typed |= {
        "15%": (0.15, "0%"),
        "TRUE": True,
        "2024-01-02": datetime.date(2024, 1, 2),
        "06:10": (datetime.time(6, 10), "h:mm"),
        "6:30 AM": (datetime.time(6, 30), "h:mm AM/PM"),
        "12:05:09 PM": (datetime.time(12, 5, 9), r"[$-409]h:mm:ss\ AM/PM;@"),
        "01:30.5": (datetime.time(0, 1, 30, 500_000), "mm:ss.0"),
        "26:00": (datetime.timedelta(hours=26), "[h]:mm"),
        "6:30:00": (datetime.timedelta(hours=6.5), "[h]:mm:ss"),
        "90:00": (datetime.timedelta(minutes=90), "[mm]:ss"),
    }
    rows = [["Ferry questions"], [], ["Question", "Answer", "Note"], *(["Q", cell] for cell in typed.values())]
    loaded, said = told(lambda: load_data(workbook("a.xlsx", About=[["Read me"]], Rows=rows)))
    assert list(loaded) == [chat("Q", text) for text in typed]
    assert "['About'] are not read" in said and "row 3 of the sheet 'Rows' for the header" in said


def test_a_workbooks_sheets_are_read_together_or_as_splits():
    first, second = ([list(row), list(row.values())] for row in ROWS)
    assert list(load_data(workbook("a.xlsx", May=first, June=second, July=first[:1]))) == EXPECTED
    with pytest.raises(DataError, match="and no 'dev'"):
        load_data("a.xlsx", split="dev")
    assert list(load_data("a.xlsx", split="June")) == EXPECTED[1:]
    for names in (("Train", "Test"), ("Training data", "Test set"), ("FAQ", "FAQ test")):
        workbook("a.xlsx", **dict(zip(names, (first, second), strict=True)))
        assert [list(load_data("a.xlsx")), list(load_data("a.xlsx", split="test"))] == [EXPECTED[:1], EXPECTED[1:]]
    with pytest.raises(DataError, match="a.xlsx sheet 'S' row 3: 'answer' contains the error of a formula"):
        load_data(workbook("a.xlsx", S=[*first, ["Q", "#N/A"]]))


SHOWN = {
    "$12.50": (12.5, '"$"#,##0.00'),
    "$1,234.50": (1234.5, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'),
    "-$3.00": (-3, "$0.00"),
    "(1,234)": (-1234, "#,##0;[Red](#,##0)"),
    "12.50 €": (12.5, r"#,##0.00\ [$€-407]"),
    "1,234,567": (1234567, "#,##0"),
    "2.68": (2.675, "0.00"),
    "12.5%": (0.125, "0.0#%"),
    "1.23E+04": (12345, "0.00E+00"),
    "1.2M": (1234567, '0.0,,"M"'),
    "(555) 010-0123": (5550100123, r"\(000\)\ 000\-0000"),
    "7 kg": (7, 'General" kg"'),
    "0": (0, "0"),
    "5": (5, "@"),
}


def test_a_number_keeps_its_format_or_is_refused():
    rows = [["question", "answer", "note"], *(["Q", cell, (0.5, "# ?/?")] for cell in SHOWN.values())]
    assert chats(load_data(workbook("a.xlsx", S=rows))) == [chat("Q", text) for text in SHOWN]
    with pytest.raises(DataError, match="row 2: 'answer' contains a number in the format '# ./.'.*store it as text"):
        load_data(workbook("a.xlsx", S=[rows[0], ["Q", (0.5, "# ?/?")]]))


def test_a_merged_cell_holds_for_all_its_rows():
    rows = [["Title"], ["system", "question", "answer"], ["S", "1", "A"], [None, "2"], [], [None, "3", "B"]]
    loaded = load_data(workbook("a.xlsx", ["A1:C1", "A3:A5", "C3:C5", "B4:B5"], S=rows))
    assert list(loaded) == [chat("1", "A", system="S"), chat("2", "A", system="S"), chat("3", "B")]


def with_stored_formula(name, cell):
    """The workbook with the XML of its cell B2 replaced."""
    with ZipFile(name) as archive:
        parts = {part: archive.read(part) for part in archive.namelist()}
    with ZipFile("stored.xlsx", "w") as archive:
        for part, content in parts.items():
            archive.writestr(part, re.sub(rb'<c r="B2".*?</c>', cell, content))
    return "stored.xlsx"


def test_a_formula_gives_its_result_and_is_refused_without_one():
    name = workbook("a.xlsx", S=[["instruction", "input", "output", "length"], ["Q", "=1+1", "A", "=LEN(A2)"]])
    as_xlsxwriter_does = with_stored_formula(name, b'<c r="B2"><f>1+1</f><v>0</v></c>')
    for path in (name, as_xlsxwriter_does, workbook("b.xlsx", S=[["text"], ["=1+1"]])):
        with pytest.raises(
            DataError, match="row 2: '.*' contains a formula that was never calculated.*result or its own"
        ):
            load_data(path)
    assert list(load_data(with_stored_formula(name, b'<c r="B2"><f>1+1</f><v>2</v></c>'))) == [chat("Q\n\n2", "A")]
    assert list(load_data(with_stored_formula(name, b'<c r="B2" t="str"><f>""</f><v></v></c>'))) == [chat("Q", "A")]


def folder(**files):
    for name, content in files.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(content if isinstance(content, str) else json.dumps(content))
    return "set"


def test_a_folders_data_is_read_whatever_its_name_and_wherever_it_lies():
    Path("elsewhere").mkdir()
    write_jsonl("elsewhere/b.jsonl", ROWS[1:])
    folder(**{"a/license.csv": "question,answer\nCode?,007\n", "LICENSE.txt": "Apache"})
    for link, target in {"b": "../elsewhere", "again": "../elsewhere", "loop": ".", "up": "..", "alias": "a"}.items():
        Path("set", link).symlink_to(target)
    assert told(lambda: list(load_data("set"))) == (EXPECTED, "")


@pytest.mark.parametrize(
    "stray", [{"requirements.txt": "torch"}, {"dev-requirements.txt": "ruff"}, {"state.json": {"step": 3}}]
)
def test_what_only_lies_beside_the_data_is_named_and_not_read(stray):
    with pytest.warns(DataWarning, match=f"Not read.*{next(iter(stray))}"):
        assert list(load_data(folder(**{"a.json": ROWS} | stray))) == EXPECTED


def test_a_document_beside_chats_is_refused_with_both_readings_unless_it_is_named():
    with pytest.raises(DataError, match="notes.txt lies beside .* may be notes, or a document"):
        load_data(folder(**{"a.json": ROWS, "notes.txt": "To do"}))
    assert [len(load_data(path)) for path in ("set/*.json", ["set/a.json", "set/notes.txt"])] == [2, 3]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8"])
@pytest.mark.parametrize("head", ["Question\tAnswer", "Ferries\t\nQuestion\tAnswer", "question,answer"])
def test_a_txt_file_with_a_header_is_refused_and_both_fixes_work(head, encoding):
    text = head + ("\nQ\tA\n" if "\t" in head else "\nQ,A\n")
    with pytest.raises(DataError, match="a.txt starts with the header .* a table, or one document.*to .tsv.*a title"):
        load("a.txt", text.encode(encoding), on_bad_rows="drop")
    assert list(load("a.tsv", text.encode(encoding))) == [chat("Q", "A")]
    assert list(load("a.txt", f"Title\n{text}".encode(encoding))) == [{"text": f"Title\n{text}"}]


def test_documents_beside_text_rows_are_data():
    files = {"a.jsonl": {"text": "A"}, "b.txt": "B", "requirements.txt": "torch", "meta.json": {"n": 2}}
    assert list(load_data(folder(**files))["text"]) == ["A", "B"]


def test_many_files_get_one_note_of_a_kind():
    folder(**{f"{n}.csv": f"question;answer;note {n}\nQ{n};A;N\n" for n in range(150)})
    loaded, said = told(lambda: load_data("set"))
    notes = prepare(loaded, chatml_tokenizer()).report.notes
    assert len(notes) == 2 and all("and 147 more" in note for note in notes) and said == notes[1]
