"""An export has all that its readers need, and nothing that would mislead them."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from helpers import TIDE, call, chat, numbered_chats, say, write_jsonl
from safetensors.torch import load_file, save_file
from saved_runs import SAVING, logits, lora, plain, save_base, tune, with_vision
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoProcessor,
    AutoTokenizer,
    LlavaProcessor,
    SiglipImageProcessorPil,
)
from vocabularies import (
    NOT_FOR_TEXT,
    TEMPLATES,
    _packaged,
    chatml_tokenizer,
    small_tokenizer,
    template,
    tiny_model,
    tokenizer,
)

import trl_ext
from trl_ext.cli import main
from trl_ext.exporting import extra_tensors, lineage
from trl_ext.exporting.older_config import add_older_names
from trl_ext.exporting.template import prepare_template

METHODS = pytest.mark.parametrize("adapter", [lambda: None, lora], ids=["full", "lora"])
OWN = {"config.json", "generation_config.json", "model.safetensors", "chat_template.jinja", "tokenizer.json"}
OWN |= {"tokenizer_config.json", "trl_ext_model.json", "trl_ext_state.json", "trl_ext_held_out.json"}
KEPT = {"LICENSE": "Free.", "USE_POLICY.md": "Use.", "video_preprocessor_config.json": "{}"}
LEFT = ["original/consolidated.00.pth", "original/params.json", "consolidated.safetensors", "params.json", "README.md"]
LEFT += ["onnx/model.onnx", "onnx/config.json", "openvino/model.bin", "openvino/model.xml", "model-q4.gguf", ".env"]
LEFT += ["pytorch_model.bin", "pytorch_model.bin.index.json", "tekken.json", "additional_chat_templates/rag.jinja"]
LEFT += ["train.jsonl", "secrets.yaml", "upload.py", "modeling_notes.py", "license_keys.txt", "mine.model", "docs/a.md"]
STALE = {
    "special_tokens_map.json": '{"eos_token": "<|eos|>"}',
    "added_tokens.json": '{"<old>": 400}',
    "chat_template.json": '{"chat_template": "old"}',
}
MTP = {"mtp.fc.weight": torch.arange(6.0).bfloat16(), "mtp.layers.0.norm.weight": torch.arange(4.0)}
PROMPT = "It's \"{{ 1 + 1 }}\" {% endif %} {# no #} %} C:\\new\\' é 渡し船 🚢\r\n\n\tEnd\\"
QUESTION = chat("When?", "Soon.")["messages"]


def write(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def files_in(folder="plain"):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def read(file):
    return json.loads(Path(file).read_text())


def add_tensors(tensors, file="base/model.safetensors"):
    save_file(load_file(file) | tensors, file, {"format": "pt"})


def assert_has_beside_its_model(tensors, trainer, folder="plain"):
    """Through the index, as loaders find them."""
    index = read(f"{folder}/model.safetensors.index.json")
    found = {name: load_file(f"{folder}/{file}")[name] for name, file in index["weight_map"].items()}
    assert {file.name for file in Path(folder).glob("*.safetensors")} == set(index["weight_map"].values())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in found.values())
    plain(folder).save_pretrained("without")
    own = load_file("without/model.safetensors")
    torch.testing.assert_close({name: found[name] for name in found.keys() - own.keys()}, tensors, rtol=0, atol=0)
    torch.testing.assert_close(logits(plain(folder)), logits(trainer.model), rtol=0, atol=1e-4)


@METHODS
def test_of_the_bases_files_only_what_a_model_needs_is_copied_and_listed(adapter):
    tune(save_base(), adapter(), max_steps=1)
    write("base", KEPT | STALE | dict.fromkeys(LEFT, "{}"))
    write("base", {"processor_config.json": '{"chat_template": "old", "patch_size": 14}'})
    write("out", {"notes.txt": "Mine."})
    assert f"Copied from base: {', '.join(sorted([*KEPT, 'processor_config.json']))}." in trl_ext.export("out", "plain")
    assert files_in() == {*OWN, *KEPT, "processor_config.json"}
    assert {name: Path("plain", name).read_text() for name in KEPT} == KEPT
    assert read("plain/processor_config.json") == {"patch_size": 14}
    assert AutoTokenizer.from_pretrained("plain").eos_token == "<|im_end|>"


def test_the_code_that_a_config_names_is_copied_with_what_it_imports():
    save_base()
    named = {"auto_map": {"AutoModel": "ferry.Model", "AutoTokenizer": ["harbour/ferry--words.Slow", None]}}
    code = {"ferry.py": "from .parts.hull import Hull", "parts/hull.py": "from .keel import Keel", "parts/keel.py": ""}
    code["words.py"] = "from .ferry import Model"
    write("base", code | {"config.json": json.dumps(read("base/config.json") | named), "parts/token.py": "KEY = 1"})
    tune("base", lora(), max_steps=1)
    trl_ext.export("out", "plain")
    assert files_in() == {*OWN, *code}


def test_a_base_that_is_a_run_gives_its_own_bases_files_and_nothing_of_that_run():
    write(save_base(), KEPT)
    add_tensors(MTP)
    tune(output_dir="first", eval_fraction=0.25, **SAVING)
    write("first", {"train.jsonl": "{}", "NOTICE": "Ours."})
    trainer = tune("first", lora(), max_steps=1)
    trl_ext.export("out", "plain")
    assert {name for name in files_in() if "safetensors" not in name} == {*OWN, *KEPT, "NOTICE"} - {"model.safetensors"}
    assert read("plain/trl_ext_state.json") == read("out/trl_ext_state.json")
    assert_has_beside_its_model(MTP, trainer)


@pytest.mark.parametrize("is_same", [True, False])
def test_a_sentencepiece_model_is_kept_with_the_added_tokens_unless_the_run_has_another_vocabulary(is_same):
    tok = tokenizer("qwen2_5", "sentencepiece")
    tiny_model(tok, "llama", hidden_size=8, vocab_size=32008).save_pretrained("base")
    tok.save_pretrained("base")
    original = shutil.copy(
        _packaged("mistral-common", "mistral_common/data/tokenizer.model.v1"), "base/tokenizer.model"
    )
    used = AutoTokenizer.from_pretrained("base") if is_same else chatml_tokenizer()
    used.add_tokens(["<|im_end|>"], special_tokens=True)
    tune(given={"processing_class": used}, max_steps=1)
    remarks = trl_ext.export("out", "plain")
    if is_same:
        assert Path("plain/tokenizer.model").read_bytes() == Path(original).read_bytes()
        assert read("plain/added_tokens.json") == {"<|im_end|>": 32000}
    else:
        assert files_in() == OWN and "Left out tokenizer.model" in remarks


@pytest.mark.parametrize("is_text_class", [False, True])
@METHODS
def test_the_mtp_module_is_kept_also_by_an_export_of_the_export(adapter, is_text_class, monkeypatch):
    save_base(with_vision("qwen3_5"))
    add_tensors(MTP)
    monkeypatch.setattr(extra_tensors, "SHARD_BYTES", 1)
    trainer = tune(AutoModelForCausalLM.from_pretrained("base") if is_text_class else "base", adapter(), max_steps=1)
    assert "2 tensors for multi-token prediction" in trl_ext.export("out", "plain")
    assert_has_beside_its_model(MTP, trainer)
    assert len(list(Path("plain").glob("model-*-of-00003.safetensors"))) == 3
    shutil.rmtree("base")
    trl_ext.export("plain", "again")
    assert_has_beside_its_model(MTP, trainer, "again")


@pytest.mark.parametrize(("declared", "layers", "is_kept"), [(1, 2, True), (0, 2, False), (1, 1, False)])
def test_a_layer_after_the_last_is_kept_if_the_config_declares_it_for_mtp(declared, layers, is_kept):
    save_base(num_nextn_predict_layers=declared)
    extra = {"model.layers.2.eh_proj.weight": torch.arange(5.0)}
    add_tensors(extra)
    trainer = tune(max_steps=1, model_init_kwargs={"num_hidden_layers": layers})
    trl_ext.export("out", "plain")
    if is_kept:
        assert_has_beside_its_model(extra, trainer)
    else:
        assert files_in() == OWN


def test_a_base_that_is_gone_is_said_and_can_be_named():
    write(save_base(), KEPT)
    tune(max_steps=1)
    shutil.move("base", "moved")
    assert "The base base can't be reached" in trl_ext.export("out", "plain") and files_in() == OWN
    trl_ext.export("out", "whole", base_model="moved")
    assert files_in("whole") == {*OWN, *KEPT}


def run_on_hub_base(monkeypatch):
    """A full run that names me/base at v1, on a machine that is offline and has an empty cache."""
    trainer = tune(max_steps=1)
    record = read("out/trl_ext_model.json") | {"base": "me/base", "revision": "v1"}
    write("out", {"trl_ext_model.json": json.dumps(record)})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return trainer


@pytest.mark.parametrize("is_sharded", [True, False])
def test_only_what_is_needed_is_fetched_from_the_hub(monkeypatch, is_sharded):
    save_base()
    trainer, fetched, needed = run_on_hub_base(monkeypatch), set(), set(KEPT)
    write("base", KEPT | dict.fromkeys(LEFT, "{}"))
    if is_sharded:
        save_file(MTP, "base/last.safetensors")
        files = dict.fromkeys(load_file("base/model.safetensors"), "model.safetensors")
        index = {"weight_map": files | dict.fromkeys(MTP, "last.safetensors")}
        write("base", {"model.safetensors.index.json": json.dumps(index)})
        needed |= {"model.safetensors.index.json", "last.safetensors", "config.json"}

    class Hub:
        def list_repo_tree(self, name, revision, recursive):
            assert (name, revision) == ("me/base", "v1")
            return [huggingface_hub.RepoFile(path=file, size=1, oid="0") for file in files_in("base")]

        def parse_safetensors_file_metadata(self, name, file, revision):
            return SimpleNamespace(tensors=load_file(f"base/{file}"))

    def download(name, file, revision):
        assert (name, revision) == ("me/base", "v1")
        fetched.add(file)
        return f"base/{file}"

    monkeypatch.setattr(lineage, "HfApi", Hub)
    monkeypatch.setattr(lineage, "hf_hub_download", download)
    assert "lacks" not in trl_ext.export("out", "plain")
    assert fetched == needed and files_in() >= KEPT.keys()
    if is_sharded:
        assert_has_beside_its_model(MTP, trainer)


def test_without_the_hub_the_cache_is_used_and_the_gap_is_said(monkeypatch):
    write(save_base(), KEPT)
    run_on_hub_base(monkeypatch)
    assert "me/base can't be reached" in trl_ext.export("out", "plain") and files_in() == OWN
    shutil.copytree("base", f"hub/models--me--base/snapshots/{'a' * 40}")
    write("hub/models--me--base", {"refs/v1": "a" * 40})
    assert "only those in the cache" in trl_ext.export("out", "cached") and files_in("cached") == {*OWN, *KEPT}


def test_the_settings_are_also_under_their_older_names():
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"original_max_position_embeddings": 16}
    save_base(rope_parameters=scaling | {"rope_theta": 77.0})
    tok = AutoTokenizer.from_pretrained("base", extra_special_tokens=["<|im_start|>"], image_token="<|bos|>")
    trainer = tune(given={"processing_class": tok}, max_steps=1)
    trl_ext.export("out", "plain")
    model, stored = read("plain/config.json"), read("plain/tokenizer_config.json")
    assert (model["rope_theta"], model["rope_scaling"], model["torch_dtype"]) == (77.0, scaling, "float32")
    assert plain("plain").config.rope_parameters == trainer.model.config.rope_parameters
    assert (stored["chat_template"], stored["tokenizer_class"]) == (tok.chat_template, "PreTrainedTokenizerFast")
    assert stored["additional_special_tokens"] == ["<|im_start|>"]
    assert stored["extra_special_tokens"] == {"image_token": "<|bos|>"}
    assert sorted(AutoTokenizer.from_pretrained("plain").all_special_tokens) == sorted(tok.all_special_tokens)


def test_a_nested_config_with_a_rope_for_each_kind_of_layer_gets_the_older_names():
    model, scaling = with_vision("gemma3"), {"rope_type": "linear", "factor": 8.0}
    model.config.text_config.rope_parameters["full_attention"] = scaling | {"rope_theta": 300.0}
    model.config.text_config.rope_parameters["sliding_attention"]["rope_theta"] = 20.0
    tune(save_base(model), max_steps=1)
    trl_ext.export("out", "plain")
    text = read("plain/config.json")["text_config"]
    assert (text["rope_theta"], text["rope_local_base_freq"], text["rope_scaling"]) == (300.0, 20.0, scaling)


@pytest.mark.parametrize("architecture", ["gemma4_text", "olmo3", "gpt_oss", "qwen2_vl", "qwen3_5", "phi3", "gpt2"])
def test_the_older_names_dont_change_what_transformers_5_reads(architecture):
    config = AutoConfig.for_model(architecture)
    config.save_pretrained("plain")
    list(add_older_names(Path("plain"), type(config)))
    ropes = [
        getattr(c.get_text_config(), "rope_parameters", None) for c in (AutoConfig.from_pretrained("plain"), config)
    ]
    assert ropes[0] == ropes[1]


def save_base_with(source):
    tok = chatml_tokenizer()
    tok.chat_template = source
    tiny_model(tok, "llama").save_pretrained("base")
    tok.save_pretrained("base")
    return tok


@pytest.mark.parametrize("is_named", [False, True])
def test_a_tool_call_is_parsed_also_after_a_second_run_on_the_export(is_named):
    source = template("qwen2_5")
    save_base_with({"default": chatml_tokenizer().chat_template, "tool_use": source} if is_named else source)
    tune(max_steps=1, system_prompt="Be brief.")
    trl_ext.export("out", "plain")
    tune("plain", max_steps=1, output_dir="second")
    trl_ext.export("second", "again")
    for tok in map(AutoTokenizer.from_pretrained, ("plain", "again")):
        messages = [say("user", "Tide?"), say("assistant", "", tool_calls=[call({"port": "Oban"})])]
        prompt = tok.apply_chat_template(messages[:1], [TIDE], add_generation_prompt=True, tokenize=False)
        answer = tok.apply_chat_template(messages, [TIDE], tokenize=False).removeprefix(prompt).rstrip()
        [parsed] = tok.parse_response(answer, prefix=prompt)["tool_calls"]
        assert parsed["function"] == {"name": "tide", "arguments": {"port": "Oban"}}


def rendered(tok, messages, **options):
    return tok.apply_chat_template(messages, tokenize=False, **options)


@pytest.mark.parametrize("is_named", [False, True])
def test_the_system_prompt_is_the_default_and_stays_text(is_named):
    source = chatml_tokenizer().chat_template
    base = save_base_with({"default": source, "tool_use": "\n  " + source} if is_named else source)
    trainer = tune(rows=[{"messages": QUESTION}] * 2, max_steps=1, system_prompt=PROMPT)
    trl_ext.export("out", "plain")
    tok = AutoTokenizer.from_pretrained("plain")
    assert tok.apply_chat_template(QUESTION)["input_ids"] == trainer.train_dataset[0]["input_ids"]
    assert rendered(tok, QUESTION, tools=[TIDE]) == rendered(base, [say("system", PROMPT), *QUESTION], tools=[TIDE])
    for own in ([say(role, "Mine."), *QUESTION] for role in ("system", "developer")):
        assert rendered(tok, own) == rendered(base, own)
    for file in Path("plain").rglob("*.jinja"):  # as a reader of tokenizer_config.json alone
        file.unlink()
    assert AutoTokenizer.from_pretrained("plain").chat_template == tok.chat_template


def test_an_export_can_be_exported_evaluated_and_trained_with_another_system_prompt():
    tune(save_base(), max_steps=1, system_prompt=PROMPT)
    trl_ext.export("out", "plain")
    trl_ext.export("plain", "again")
    assert Path("again/chat_template.jinja").read_bytes() == Path("plain/chat_template.jinja").read_bytes()
    data = write_jsonl("data.jsonl", numbered_chats(4))
    losses = [trl_ext.evaluate(name, data, samples=0).eval_loss for name in ("out", "plain")]
    assert losses[0] == pytest.approx(losses[1])
    tune("plain", max_steps=1, system_prompt="Second.", output_dir="second")
    trl_ext.export("second", "last")
    tok = AutoTokenizer.from_pretrained("last")
    assert rendered(tok, QUESTION) == rendered(chatml_tokenizer(), [say("system", "Second."), *QUESTION])
    assert "渡し船" not in tok.chat_template


def test_each_of_trls_templates_takes_the_default_or_is_left_as_it_was():
    names = [file.stem for file in TEMPLATES.glob("*.jinja") if "training" not in file.stem]
    base, tok = small_tokenizer(""), small_tokenizer("")
    for name in (name for name in names if name not in NOT_FOR_TEXT):
        base.chat_template = tok.chat_template = template(name)
        [remark] = prepare_template(tok, PROMPT)
        try:
            trained = rendered(base, [say("system", PROMPT), *QUESTION])
        except Exception:
            assert "can't take" in remark and tok.chat_template == template(name), name
        else:
            assert rendered(tok, QUESTION) == trained, name


@pytest.mark.parametrize("flags", [[], ["--use_peft", "--lora_target_modules", "q_proj"]], ids=["full", "lora"])
def test_a_text_run_on_a_vision_base_is_exported_with_the_processors_files(flags):
    """Without torchvision, which the tests' environment lacks."""
    save_base(with_vision("qwen3_5"))
    processor = {"processor_class": "Qwen3VLProcessor", "patch_size": 16}
    files = {
        "preprocessor_config.json": json.dumps(processor | {"image_processor_type": "Qwen2VLImageProcessorFast"}),
        "video_preprocessor_config.json": json.dumps(processor | {"video_processor_type": "Qwen3VLVideoProcessor"}),
    }
    write("base", files)
    data = write_jsonl("data.jsonl", numbered_chats(8))
    options = f"--model_name_or_path base --dataset_name {data} --output_dir out --max_steps 2 --report_to none"
    assert main(["train", *options.split(), "--learning_rate", "1e-2", "--system_prompt", "Be brief.", *flags]) == 0
    assert main(["export", "out", "--output_dir", "plain"]) == 0
    assert {name: Path("plain", name).read_text() for name in files} == files
    assert "Be brief." in rendered(AutoTokenizer.from_pretrained("plain"), QUESTION)


def test_a_processor_gets_the_default_and_keeps_the_response_schema():
    save_base()
    tune(max_steps=1, system_prompt=PROMPT)
    LlavaProcessor(SiglipImageProcessorPil(), chatml_tokenizer(), chat_template=template("qwen2_5")).save_pretrained(
        "out"
    )
    trl_ext.export("out", "plain")
    processor = AutoProcessor.from_pretrained("plain")
    expected = rendered(chatml_tokenizer(), [say("system", PROMPT), *QUESTION])
    assert isinstance(processor, LlavaProcessor) and processor.tokenizer.response_template
    assert rendered(processor, QUESTION) == rendered(processor.tokenizer, QUESTION) == expected


def test_whoever_may_read_the_config_may_read_the_weights():
    tune(save_base())
    trl_ext.export("out", "plain")
    assert Path("plain/model.safetensors").stat().st_mode == Path("plain/config.json").stat().st_mode
