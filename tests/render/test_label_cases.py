"""Model-written cases, each standing for a kind of fault reported against SFT tools, on the real vocabularies."""

import json
from pathlib import Path

import pytest
from datasets import disable_caching, enable_caching, load_dataset
from helpers import trained_runs, trainer, write_jsonl
from vocabularies import tiny_model, tokenizer

import trl_ext

FILES = sorted(Path(__file__).parent.glob("*_cases.jsonl"))
CASES = [json.loads(line) for file in FILES for line in file.read_text(encoding="utf-8").splitlines()]
LOADERS = {
    "load_data": trl_ext.load_data,
    "datasets": lambda path: load_dataset("json", data_files=path, split="train"),
}


@pytest.fixture(autouse=True)
def without_the_cache():
    """Its key holds a digest of the vocabulary, which takes longer than a case."""
    disable_caching()
    yield
    enable_caching()


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case, loader):
    tok = tokenizer(case["template"])
    tok.chat_template = case.get("template_text", tok.chat_template)
    if loader == "datasets" and isinstance(case["rows"][0], list):
        case = case | {"rows": [{"messages": row} for row in case["rows"]]}  # a dataset's rows are objects
    if case.get("edit_template"):
        tok.chat_template = "{# edited #}" + tok.chat_template

    def load(key):
        return (
            case.get(key)
            if key not in case or case.get("from_list")
            else LOADERS[loader](write_jsonl(f"{key}.jsonl", case[key]))
        )

    def build():
        # Without the fold nothing is probed, which on these vocabularies would take most of the time.
        model = tiny_model(tok, "llama" if case["template"].startswith("llama") else "qwen2", hidden_size=8)
        return trainer(load("rows"), tok, model, load("eval_rows"), share_prefixes=False, **case["config"])

    if "error" in case:
        with pytest.raises(getattr(trl_ext, case["error"])) as raised:
            build()
        assert all(word in str(raised.value) for word in case.get("mentions", []))
        return
    examples = list(build().train_dataset)
    runs = [[run.strip() for run in trained_runs(example, tok)] for example in examples]
    texts = [tok.decode(example["input_ids"]) for example in examples]
    if "trained" in case:
        assert runs == case["trained"]
    else:
        assert sum(runs, []) == case["trained_overall"]
    if "untrained_has" in case:
        masked = [id_ for id_, label in zip(*examples[0].values(), strict=True) if label == -100]
        assert case["untrained_has"] in tok.decode(masked)
    if "text_lacks" in case:
        assert not any(case["text_lacks"] in text for text in texts)
    assert all(text.startswith(case.get("each_starts_with", "")) for text in texts)
