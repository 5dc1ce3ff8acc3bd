import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, numbered_chats, prepare, write_jsonl
from vocabularies import chatml_tokenizer

from trl_ext import DataError, load_data
from trl_ext.cli import main


@pytest.fixture(scope="module")
def written(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("written")
    data = write_jsonl(folder / "data.jsonl", numbered_chats(10))
    flags = f"--model_name_or_path {model_folder} --dataset_name {data} --eval_fraction 0.2 --output_dir {folder}/new"
    assert main(["prepare", *flags.split()]) == 0
    return folder / "new"


def test_a_change_to_any_file_is_refused(written):
    files = [file.relative_to(written) for file in written.rglob("*") if file.is_file()]
    assert len(files) == 9
    for number, file in enumerate(files):
        path = shutil.copytree(written, Path(str(number))) / file
        content = path.read_bytes()
        at = content.rindex(b": 2") + 2 if file.name == "trl_ext_manifest.json" else len(content) * 3 // 4
        path.write_bytes(content[:at] + bytes([content[at] ^ 2]) + content[at + 1 :])
        with pytest.raises(DataError, match=f"{path} was changed"):
            load_data(str(number))


def test_further_files_and_a_split_opened_alone_do_no_harm(written):
    folder = shutil.copytree(written, Path("copy"))
    load_data(folder).map(lambda row: {"n": 1})
    (folder / "README.md").write_text("Ours.")
    assert len(load_data(folder)) == 8
    shutil.rmtree(folder / "test")
    assert prepare(load_data(folder / "train"), chatml_tokenizer()).report.rows_in == 8


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize(
    "keys", ["format_version", "splits", "splits train", "splits train size", "splits train tokenizer"]
)
def test_a_manifest_that_lacks_a_key_is_named(written, keys, is_released):
    path = (
        shutil.copytree(ROOT / "tests/released/2f2e370/prepared" if is_released else written, Path("copy"))
        / "trl_ext_manifest.json"
    )
    holder = manifest = json.loads(path.read_text())
    *outer, last = keys.split()
    for key in outer:
        holder = holder[key]
    del holder[last]
    path.write_text(json.dumps(manifest))
    with pytest.raises(DataError, match="trl_ext_manifest.json (is missing or damaged|was changed)"):
        load_data("copy")
