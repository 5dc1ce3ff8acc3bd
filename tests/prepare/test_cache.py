import importlib
import json
import shutil
from pathlib import Path

import datasets
import pytest
from helpers import chat, config, numbered_chats, prepare, write_jsonl
from vocabularies import chatml_tokenizer

import trl_ext
from trl_ext import MaskedDataError, load_data, prepare_dataset
from trl_ext.cli import main

cache_module = importlib.import_module("trl_ext.prepare.cache")


def hits(rows=None, name="data.jsonl", tok=None, **options):
    prepared = prepare(load_data(write_jsonl(name, rows or numbered_chats(9))), tok or chatml_tokenizer(), **options)
    return "Read from the cache." in prepared.report.notes, prepared


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache" / "trl_ext"


def test_the_cache_goes_by_content_and_never_by_name(cache):
    (first_hit, first), (second_hit, second) = hits(), hits(name="renamed.jsonl", learning_rate=1, dataset_num_proc=2)
    assert (first_hit, second_hit, second.dataset[:]) == (False, True, first.dataset[:])
    assert second.report.to_dict() | {"notes": []} == first.report.to_dict()
    edited, extended = chatml_tokenizer(), chatml_tokenizer()
    edited.chat_template += " "
    extended.add_tokens("Question")
    changes = [
        {"rows": numbered_chats(8) + [chat("Question 8", "Answer 9 and")]},
        {"tok": edited},
        {"tok": extended},
        {"train_on_turns": "last"},
    ]
    assert not any(hits(**change)[0] for change in changes)


def test_the_cache_knows_the_special_tokens_that_a_template_writes(cache):
    tok = chatml_tokenizer()
    tok.chat_template = "{{ pad_token }}" + tok.chat_template
    for token in ("<|eos|>", "<|im_start|>"):
        assert hits(tok=tok, pad_token=token)[1].dataset[0]["input_ids"][0] == tok.convert_tokens_to_ids(token)


def test_the_verdict_comes_with_the_hit(cache):
    options = {"rows": [chat("Q", "A"), chat("Anyone?")], "assistant_only_loss": True}
    assert not hits(max_masked_fraction=0.5, **options)[0]
    with pytest.raises(MaskedDataError, match=r"row 1 \(other.jsonl:2\)") as raised:
        hits(name="other.jsonl", **options)
    assert "Read from the cache." in raised.value.report.notes


def test_the_key_covers_every_module_of_the_package(cache, monkeypatch):
    copy = shutil.copytree(Path(trl_ext.__file__).parent, Path("trl_ext").resolve())
    monkeypatch.setattr(
        cache_module, "__file__", str(copy / Path(cache_module.__file__).relative_to(Path(trl_ext.__file__).parent))
    )
    monkeypatch.setattr(cache_module, "_code_digest", cache_module._code_digest.__wrapped__)
    assert (hits()[0], hits()[0]) == (False, True)
    (copy / "render/spans/turns.py").write_text("# another masking rule")
    assert not hits()[0]
    digests = {cache_module._code_digest()}
    for module in (modules := list(copy.rglob("*.py"))):
        module.write_text(module.read_text() + "#")
        digests.add(cache_module._code_digest())
    assert len(digests) == len(modules) + 1 > 50


def cut_off(content):
    return content[: len(content) // 2]


def with_a_late_byte_changed(content):
    return content[:-40] + bytes([content[-40] ^ 1]) + content[-39:]


def without(key):
    return lambda content: json.dumps({k: v for k, v in json.loads(content).items() if k != key}).encode()


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        *[(file, cut_off) for file in ("data.arrow", "entry.json", "row_numbers.npy")],
        *[(file, with_a_late_byte_changed) for file in ("data.arrow", "row_numbers.npy")],
        *[("entry.json", without(key)) for key in ("format_version", "report", "files", "checksum")],
        ("entry.json", lambda content: content.replace(b'"rows_kept": 9', b'"rows_kept": 8')),
        ("entry.json", lambda content: b"[]"),
    ],
)
def test_a_damaged_cache_entry_is_made_again(cache, file, damage):
    expected = hits()[1].dataset[:]
    [path] = cache.glob(f"*/{file}")
    path.write_bytes(damage(path.read_bytes()))
    hit, prepared = hits()
    assert (hit, prepared.dataset[:], prepared.report.rows_kept) == (False, expected, 9)
    assert hits()[0]


def test_a_full_disk_is_named_and_leaves_nothing_behind(cache, model_folder, capsys):
    resource = pytest.importorskip("resource")
    rows, tok, args = load_data(write_jsonl("data.jsonl", numbered_chats(300))), chatml_tokenizer(), config()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="Can't cache.*HF_DATASETS_CACHE"):
            prepare_dataset(rows, tok, args)
        assert main(["check", "--model_name_or_path", model_folder, "--dataset_name", "data.jsonl"]) == 2
        assert "Can't cache" in capsys.readouterr().err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(cache.iterdir())
    assert len(prepare_dataset(rows, tok, args).dataset) == 300
