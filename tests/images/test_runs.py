"""From a file with images to a model that is given them: the commands, resuming, and TRL's path."""

import base64
import io
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from folds import SGD
from helpers import Page, chat, dataset, trainer, write_jsonl
from PIL import Image
from safetensors.torch import load_file, save_file
from servers import answering
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling
from vision_models import as_at_inference, asking, noise, saved, seeing

from trl_ext import DataError, Run, evaluate, load_data, predict
from trl_ext.cli import main
from trl_ext.errors import DataWarning, ModelError

COLOURS = {"red": (250, 0, 0), "blue": (0, 0, 250)}


@pytest.fixture
def command(capsys):
    processor, model = seeing()
    for part in (processor, model):
        part.save_pretrained("base")
    Path("data").mkdir()
    for name, colour in COLOURS.items():
        Image.new("RGB", (32, 16), colour).save(f"data/{name}.png")
    write_jsonl("data/rows.jsonl", [chat("Colour?", name) | {"image": f"{name}.png"} for name in COLOURS])

    def run(line):
        capsys.readouterr()
        return main(shlex.split(line)), *capsys.readouterr()

    return run


def test_check_counts_image_tokens_and_shows_thumbnails(command):
    status, out, _ = command("check base data/rows.jsonl --html page.html")
    assert status == 0 and "2 in 2 examples, with 92 tokens" in out and "[image: 46 tokens]" in out
    assert Path("page.html").read_text().count('<img src="data:image/jpeg') == 2
    assert "script" not in Page(Path("page.html").read_text()).tags
    smaller = """--processor_init_kwargs '{"size": {"longest_edge": 16}}'"""
    assert "[image: 7 tokens]" in command(f"check base data/rows.jsonl {smaller}")[1]
    status, _, err = command("""check base data/rows.jsonl --processor_init_kwargs '{"sizes": 1}'""")
    assert status == 2 and "has 'sizes', which the processor" in err
    status, _, err = command("check base data/rows.jsonl --dataset_columns image=photo")
    assert status == 1 and "--dataset_columns photo=image" in err
    status, _, err = command("prepare --model_name_or_path base --dataset_name data/rows.jsonl --output_dir folder")
    assert status != 0 and "can't hold images" in err and not Path("folder").exists()


def test_a_model_learns_from_its_images_and_each_command_gives_it_them(command, monkeypatch):
    flags = """--use_peft false --learning_rate 0.01 --max_steps 50 --processor_init_kwargs '{"size": {"longest_edge": 16}}'"""
    status, out, err = command(f"train base data/rows.jsonl --output_dir out {flags}")
    assert status == 0 and "2 of 2 answers" in out and "[image red.png]" in out, err
    assert json.loads(command("evaluate out --json")[1])["exact_match"] == 1
    assert command("export out")[0] == 0
    write_jsonl("data/new.jsonl", [{"question": "Colour?", "image": f"{name}.png"} for name in ("blue", "red")])
    assert [row["prediction"] for row in predict("out-export", "data/new.jsonl")] == ["blue", "red"]
    monkeypatch.setattr("sys.stdin", io.StringIO("/image 'data/blue.png'\nColour?\n/image data/red.png\nColour?\n"))
    assert command("chat out-export")[1].split() == ["blue", "red"]
    monkeypatch.setattr("sys.stdin", io.StringIO("Colour?\n"))
    assert command("chat out --image data/blue.png")[1].split() == ["blue"]

    processor = transformers.AutoProcessor.from_pretrained("out-export")
    prompt = as_at_inference(processor, asking(["data/red.png", "Colour?"], "")["messages"][:1], prompt=True)
    written = transformers.AutoModelForImageTextToText.from_pretrained("out-export").generate(
        **prompt, max_new_tokens=9
    )
    assert processor.image_processor.size["longest_edge"] == 16
    assert json.loads(Path("out-export/preprocessor_config.json").read_text())["size"] == {"longest_edge": 16}
    assert processor.decode(written[0, prompt["input_ids"].shape[1] :]) == " red<end_of_utterance>"

    weights = load_file(file := "out-export/model.safetensors")
    save_file(
        {name: value * (2 if "connector" in name else 1) for name, value in weights.items()}, file, {"format": "pt"}
    )
    with pytest.raises(ModelError, match="doesn't reproduce the trained model"):
        Run("out-export").load_model()


def test_an_adapter_is_exported_and_compared_with_its_base(command):
    assert command("train base data/rows.jsonl --output_dir out --max_steps 4")[0] == 0
    assert command("export out")[0] == 0
    losses = [
        json.loads(command(f"evaluate {run} data/rows.jsonl --json --compare")[1]) for run in ("out", "out-export")
    ]
    assert losses[0]["eval_loss"] == pytest.approx(losses[1]["eval_loss"], abs=1e-4)
    assert losses[0]["eval_loss"] < losses[0]["base"]["eval_loss"]


def test_a_run_resumes_wherever_its_images_lie_but_not_with_a_changed_one():
    def built(folder):
        options = SGD | {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 1}
        return trainer(load_data(f"{folder}/rows.jsonl"), *seeing(), **options)

    write_jsonl("rows.jsonl", [asking([saved(n), "What?"], "It.") for n in range(2)])
    (whole := built(".")).train()
    shutil.copytree(".", "moved", ignore=shutil.ignore_patterns("moved"))
    (resumed := built("moved")).train("moved/out/checkpoint-1")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    saved(7, name="moved/1.png")
    Path("1.png").unlink()  # else the path would name two files
    with pytest.raises(DataError, match="Can't resume.*the data changed"):
        built("moved").train("moved/out/checkpoint-1")
    with pytest.raises(DataError, match="1.png was changed or removed"):
        list(resumed.get_train_dataloader())


def pictured():
    return Dataset.from_list([chat("What?", f"It is {n}.") | {"images": [noise(n)]} for n in range(2)])


def test_a_run_that_went_through_trls_collator_resumes():
    processor, model = seeing()
    options = SGD | {"save_strategy": "steps", "save_steps": 1}
    with pytest.warns(DataWarning, match="images go to your collator"):  # so it stores what releases did for images
        given = {"data_collator": DataCollatorForVisionLanguageModeling(processor)}
        trainer(pictured(), processor, model, given=given, **options).train()
    with pytest.warns(DataWarning, match="from an earlier release. The data is the same"):
        assert trainer(pictured(), *seeing(), **options).train("out/checkpoint-1").global_step == 2
    with pytest.raises(DataError, match="the data changed"):
        trainer(pictured().map(lambda row: chat("Who?", "He.")), *seeing(), **options).train("out/checkpoint-1")


def test_a_processor_that_cant_be_laid_out_and_a_transform_take_trls_path_and_are_guarded():
    class Prefixing(transformers.LlavaProcessor):
        def __call__(self, images=None, text=None, **options):
            return super().__call__(images=images, text=[f"Look. {each}" for each in text], **options)

    processor, model = seeing("llava")
    transformed = pictured().with_transform(lambda batch: batch)
    with pytest.warns(DataWarning, match="come from a transform"):
        assert trainer(transformed, processor, model, max_steps=1).train().training_loss > 0
    processor.__class__ = Prefixing
    with pytest.warns(DataWarning, match="can't be laid out in advance: it changes the text"):
        assert isinstance(trainer(pictured(), processor, model).data_collator, DataCollatorForVisionLanguageModeling)
    with pytest.raises(ValueError, match="laid out in advance.*on_duplicates would be ignored"):
        trainer(pictured(), processor, model, on_duplicates="drop")


def test_a_collator_that_would_drop_the_images_is_refused():
    built = trainer(dataset([asking([saved(0)], "It.")]), *seeing())
    built.data_collator = transformers.DataCollatorForSeq2Seq(built.processing_class.tokenizer)
    with pytest.raises(ValueError, match="prepared with images, which this collator"):
        built.train()


def test_held_out_rows_keep_their_images_under_a_formatting_func_and_in_another_folder(monkeypatch):
    rows = dataset([{"image": saved(n), "word": "ab"[n % 2]} for n in range(10)])
    given = {"formatting_func": lambda row: f"<image>It is {row['word']}."}
    built = trainer(rows, *seeing(), given=given, eval_fraction=0.2, max_steps=1)
    built.train(), built.save_model()
    loss = built.evaluate()["eval_loss"]
    monkeypatch.chdir("out")
    result = evaluate(".", samples=0)
    assert (result.rows, result.eval_loss) == (2, pytest.approx(loss, abs=1e-4))


def test_held_out_images_are_found_after_they_moved(command, monkeypatch):
    Path("old").mkdir()
    for name in ("base", "data"):
        shutil.move(name, "old")
    monkeypatch.chdir("old")
    flags = "--use_peft false --eval_fraction 0.5 --max_steps 2"
    assert command(f"train base data/rows.jsonl --output_dir out {flags}")[0] == 0
    loss = pytest.approx(json.loads(Path("out/trainer_state.json").read_text())["best_metric"], abs=1e-4)
    monkeypatch.chdir("..")
    Path("old").rename("new")
    result = evaluate("new/out", samples=0)
    assert (result.rows, result.held_out, result.eval_loss) == (1, True, loss)
    Path("new/data").rename("elsewhere")
    assert evaluate("new/out", "elsewhere/rows.jsonl", samples=0).eval_loss == loss
    Path("new/out/trl_ext_config.yaml").unlink()  # as a run of SFTTrainer has none
    with pytest.raises(DataError, match="Name the data.*their images have moved"):
        evaluate("new/out")


def test_classes_of_images_are_scored_in_the_verdict_and_a_server_gets_the_pixels(command):
    rows = [chat(f"Colour {n}?", name) | {"image": f"{name}.png"} for name in COLOURS for n in range(8)]
    status, out, err = command(f"train base {write_jsonl('data/many.jsonl', rows)} --output_dir out --max_steps 2")
    assert status == 0 and "taken as 2 classes, and the brackets" in out and "generating failed" not in err
    found = predict("out", "data/rows.jsonl")
    assert {row["prediction"] for row in found} <= COLOURS.keys() and found[0]["confidence"] != found[1]["confidence"]

    def reply(path, body):
        if not body:
            return 200, {"data": [{"id": "a"}]}
        image, text = body["messages"][0]["content"]
        pixels = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2])))
        name = next(name for name, colour in COLOURS.items() if pixels.getpixel((0, 0)) == colour)
        return 200, {"choices": [{"message": {"content": f"{text['text']} {name}"}}]}

    with answering(reply, with_body=True) as (url, _):
        assert [row["prediction"] for row in predict("out", "data/rows.jsonl", server=url)] == [
            "Colour? red",
            "Colour? blue",
        ]
