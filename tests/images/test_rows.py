"""Rows with images, in each form that people have them in, and what is made of them."""

import base64
import contextlib
import io
import json
import os
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from helpers import call, chat, dataset, prepare, say, trained_runs, trainer, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from vision_models import FAMILIES, as_at_inference, asking, noise, saved, seeing
from vocabularies import chatml_tokenizer

from trl_ext import DataError, MaskedDataError, load_data
from trl_ext.core import IMAGES, WEIGHTS
from trl_ext.errors import BadRow
from trl_ext.images import Vision, decoded_image, inspect_image, placed_in, require_pixels

ASK, ANSWER = "What is it?", say("assistant", [{"type": "text", "text": "A ferry."}])
TEXT = {"type": "text", "text": ASK}


@pytest.fixture(scope="module")
def processor():
    return seeing()[0]


def images_in(example):
    return placed_in(enumerate(example[IMAGES]))


def user(*parts):
    return {"messages": [say("user", list(parts)), ANSWER]}


def forms(path, data):
    coded = base64.b64encode(data).decode()
    url, typed = f"data:image/png;base64,{coded}", [{"from": "human", "value": f"<image>\n{ASK}"}]
    return {
        "TRL's image": chat(ASK, "A ferry.") | {"image": path},
        "TRL's images": user({"type": "image"}, TEXT) | {"images": [path]},
        "prompt and completion": {
            "prompt": [say("user", ASK)],
            "completion": [say("assistant", "A ferry.")],
            "images": [path],
        },
        "LLaVA": {"conversations": [*typed, {"from": "gpt", "value": "A ferry."}], "image": path},
        "marks": chat(f"<image>{ASK}", "A ferry.") | {"images": [url]},
        "Alpaca": {"instruction": ASK, "input": "", "output": "A ferry.", "images": [path]},
        "transformers": user({"type": "image", "path": path}, TEXT),
        "a part's value": user({"type": "image", "value": path}, {"type": "text", "value": ASK}),
        "a part's content": user({"type": "image", "content": path}, {"type": "text", "content": ASK}),
        "a question's parts": {"question": [{"type": "image_url", "value": url}, TEXT], "answer": "A ferry."},
        "OpenAI": user({"type": "image_url", "image_url": {"url": url, "detail": "low"}}, TEXT),
        "OpenAI's responses": {
            "input": [say("user", [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": ASK}])],
            "output": "A ferry.",
        },
        "Anthropic": user(
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": coded}}, TEXT
        ),
        "Gemini": {
            "contents": [
                {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": coded}}, {"text": ASK}]},
                {"role": "model", "parts": [{"text": "A ferry."}]},
            ]
        },
        "Bedrock": user({"image": {"format": "png", "source": {"bytes": coded}}}, {"text": ASK}),
        "a preference pair": {
            "prompt": [say("user", [{"type": "image", "path": path}, TEXT])],
            "chosen": [ANSWER],
            "rejected": [say("assistant", "No.")],
        },
        "Ollama": {"messages": [say("user", f"<image>{ASK}", images=[coded]), say("assistant", "A ferry.")]},
        "a message's own list": {"messages": [say("user", ASK, images=[path]), say("assistant", "A ferry.")]},
    }


def assert_is_the_clean_example(prepared, processor, path):
    (example,) = prepared.dataset
    assert (
        example["input_ids"]
        == as_at_inference(processor, asking([path, ASK], "A ferry.")["messages"])["input_ids"][0].tolist()
    )
    assert trained_runs(example, processor.tokenizer) == [" A ferry.<end_of_utterance>"]
    assert [decoded_image(image.file).tobytes() for image in images_in(example)] == [noise(0).tobytes()]
    assert not prepared.report.unused


@pytest.mark.parametrize("form", forms("", b""))
def test_each_form_gives_the_processors_tokens_and_the_image(form, processor):
    path = saved(0, name="data/pictures/a.png")
    data = Path(path).read_bytes()
    write_jsonl("data/rows.jsonl", [forms("pictures/a.png", data)[form]])
    for rows in (
        load_data("data/rows.jsonl"),
        dataset([forms(path, data)[form]]),
        load_data([forms(path, data)[form]]),
    ):
        assert_is_the_clean_example(prepare(rows, processor), processor, path)


def test_pil_images_bytes_and_tables_give_the_same(processor):
    path, row = saved(0, name="data/a.png"), chat(ASK, "A ferry.")
    pictured = Dataset.from_list([row | {"images": [noise(0)]}])
    pictured.to_parquet("rows.parquet")
    pd.DataFrame([{"Question": ASK, "Answer": "A ferry.", "Image": "a.png"}]).to_csv("data/one.csv", index=False)
    pd.DataFrame([{"question": ASK, "answer": "A ferry.", "images": ["a.png"]}]).to_csv("data/list.csv", index=False)
    made = datasets.IterableDataset.from_generator(lambda: iter([row | {"image": noise(0)}]))
    for rows in (
        *(pictured, pictured.to_iterable_dataset(), made, dataset([row | {"image": Path(path).read_bytes()}])),
        *map(load_data, ("rows.parquet", "data/one.csv", "data/list.csv", [row | {"image": noise(0)}], pictured)),
    ):
        assert_is_the_clean_example(prepare(rows, processor), processor, path)


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_the_processors_and_no_image_token_is_a_target_under_any_loss(family):
    processor = seeing(family)[0]
    row = asking(["Compare\n", saved(0), "\nwith ", saved(1, (18, 45))], "The first is wider.")
    for options in ({}, {"assistant_only_loss": False}, {"prompt_loss_weight": 0.5}):
        (example,) = prepare([row], processor, **options).dataset
        assert example["input_ids"] == as_at_inference(processor, row["messages"])["input_ids"][0].tolist()
        labels, is_placeholder = (
            np.array(example["labels"]),
            np.equal(example["input_ids"], Vision(processor).placeholder),
        )
        assert all((labels[image.span] == -100).all() for image in images_in(example)) and len(images_in(example)) == 2
        assert (labels[is_placeholder] == -100).all() and (labels[:-30] != -100).any() == bool(options)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_a_layout_found_without_the_processor_is_the_processors(family):
    processor = seeing(family)[0]
    vision = Vision(processor)

    @settings(max_examples=120)
    @given(st.integers(4, 300), st.integers(4, 300))
    def check(width, height):
        ids = processor(text=processor.image_token, images=[Image.new("RGB", (width, height))])["input_ids"][0]
        assert list(vision.layout((width, height)).ids) == ids

    check()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_followed(kind):
    exif, image = Image.Exif(), Image.new("RGB", (40, 16))
    exif[0x0112] = 6
    image.paste((255, 255, 255), (0, 0, 20, 16))
    image.save("turned", kind, exif=exif)
    upright = decoded_image(file := inspect_image("turned"))
    assert (
        file.size == upright.size == (16, 40) and upright.getpixel((8, 4))[0] > 200 > 50 > upright.getpixel((8, 36))[0]
    )


def huge():
    Image.new("1", (10_000, 9_000)).save("huge.png")
    return "huge.png"


def written(data):
    Path("bad.png").write_bytes(data)
    return "bad.png"


def cut_off():
    noise(0, (300, 300)).save(buffer := io.BytesIO(), "PNG")
    return written(buffer.getvalue()[:2000])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: asking(["absent.png"], "A"), r"absent.png does not exist"),
        (lambda: asking([written(b"<html>")], "A"), "is broken, or in none of the formats"),
        (lambda: asking([cut_off()], "A"), "can't be read: .*truncated"),
        (lambda: asking([huge()], "A"), "more than 80,000,000 pixels; scale it down"),
        (lambda: asking(["https://example.invalid/a.png"], "A"), "none is fetched; download it"),
        (lambda: chat("Q", "A") | {"images": ["."]}, "it is no file"),
        (lambda: user({"type": "input_image", "file_id": "file-1"}), "only its provider holds"),
        (lambda: chat("<image><image>", "A") | {"images": [saved(0)]}, "has 1 in its column .* a place for 2"),
        (lambda: chat("<image>", "A") | {"images": [saved(0)] * 2}, "has 2 in its column .* a place for 1"),
        (lambda: chat("<image>What?", "A"), "'<image>', and there is no image for it"),
        (lambda: user({"type": "image"}), "has 0 in its column"),
        (lambda: asking("Draw.", [saved(0)]), "outside the user's messages"),
        (lambda: user({"inlineData": {"mimeType": "audio/wav", "data": ""}}), "only images can be trained"),
        (
            lambda: {"messages": [say("user", [{"type": "image", "path": "1.png"}], images=["1.png"]), ANSWER]},
            "in one place",
        ),
        (lambda: chat("Q", "A") | {"tools": [{"name": "see", "description": "<image>"}]}, "there is no image for it"),
        (lambda: user({"type": "video", "path": "a.mp4"}), "type 'video'"),
    ],
)
def test_a_bad_image_is_a_bad_row(bad, message, processor):
    path = write_jsonl("rows.jsonl", [asking([saved(1)], "A"), chat("Text alone.", "A"), bad()])
    with pytest.raises(DataError, match=f"rows.jsonl:3.*{message}"):
        prepare(load_data(path), processor)
    report = prepare(load_data(path, on_bad_rows="drop"), processor, on_bad_rows="drop").report
    assert (report.rows_kept, report.images, report.dropped["bad_row"].count) == (2, 1, 1)
    assert os.getcwd() not in json.dumps(report.to_dict())


def test_a_tokenizer_alone_refuses_images_unless_they_are_ignored():
    for row in (asking([saved(0), ASK], "A ferry."), chat(ASK, "A ferry.") | {"images": [saved(0)]}):
        with pytest.raises(DataError, match="row 0 has an image, and there is only a tokenizer"):
            trainer([row])
        texts = [
            prepare([each], chatml_tokenizer(), ignore_columns=["images"]).dataset[0]
            for each in (row, chat(ASK, "A ferry."))
        ]
        assert texts[0] == texts[1]


def test_nothing_cuts_inside_an_image(processor):
    row = asking([saved(0)], "A.", [saved(1)], "B.")
    first, second = images_in(prepare([row], processor).dataset[0])
    for length in (second.start + 1, second.span.stop - 1):
        (example,) = prepare([row], processor, max_length=length).dataset
        assert len(example["input_ids"]) == second.start and images_in(example) == [first]
    with pytest.raises(MaskedDataError, match="beyond max_length"):
        prepare([row], processor, max_length=first.span.stop - 1)
    parts = prepare([row], processor, max_length=second.span.stop - 1, overlong_strategy="split_turns").dataset
    assert [[image.file for image in images_in(part)] for part in parts] == [[first.file], [second.file]]
    for options in ({"truncation_mode": "keep_end"}, {"packing": True, "packing_strategy": "bfd_split"}):
        with pytest.raises(DataError, match="row 0 is longer .* without its image"):
            prepare([row], processor, max_length=second.start, **options)
    with pytest.raises(DataError, match="'wrapped' cuts rows anywhere"):
        prepare([row], processor, packing=True, packing_strategy="wrapped")


def test_images_tell_duplicates_held_out_prompts_and_shared_prefixes_apart(processor):
    paths = [saved(0), saved(1), saved(0, name="copy.png"), saved(2)]
    rows = [asking([path, ASK], "A ferry.") | {"w": n + 1, "from": "ab"[n % 2]} for n, path in enumerate(paths)]
    prepared = prepare(rows, processor, on_duplicates="drop", weight_column="w", source_column="from")
    assert prepared.report.dropped["duplicate"].rows == [2] and prepared.report.sources["b"].rows_kept == 2
    assert [max(example[WEIGHTS]) for example in prepared.dataset] == [1, 2, 4]
    for seed in range(4):
        built = trainer(rows, *seeing(), eval_fraction=0.5, seed=seed)
        sides = [{images_in(row)[0].file.digest for row in side} for side in (built.train_dataset, built.eval_dataset)]
        assert sides[1] and sides[0].isdisjoint(sides[1])
    report = prepare(rows, processor, packing=True, packing_strategy="shared_prefix").report
    assert 0.65 < report.distinct_tokens / report.tokens < 0.75


def test_the_cache_follows_the_images_on_disk(processor):
    path = write_jsonl("rows.jsonl", [asking([saved(0), ASK], "A ferry.")])

    def prepared():
        result = prepare(load_data(path), processor)
        return "Read from the cache." in result.report.notes, images_in(result.dataset[0])[0].file.size

    assert [prepared(), prepared()] == [(False, (40, 24)), (True, (40, 24))]
    saved(0, (24, 40))
    assert prepared() == (False, (24, 40))


def test_prepared_rows_hold_no_pixels(processor):
    pixels = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8))
    assert prepare([chat(ASK, "A") | {"image": pixels}], processor).dataset.data.nbytes < 2000


def test_plain_text_has_its_image_where_its_mark_is(processor):
    rows = [{"prompt": "See <image> and say:", "completion": " ferry", "images": [saved(0)]}]
    (example,) = prepare(rows, processor).dataset
    whole = processor(text="See <image> and say: ferry<end_of_utterance>", images=[noise(0)])["input_ids"][0]
    assert example["input_ids"] == whole and trained_runs(example, processor.tokenizer) == [" ferry<end_of_utterance>"]


def test_a_tools_result_may_have_an_image():
    processor, call = seeing("qwen3_5")[0], {"type": "function", "function": {"name": "look", "arguments": {}}}
    result = say("tool", [{"type": "image", "path": saved(0)}, {"type": "text", "text": "The screen."}])
    messages = [say("user", "Look."), say("assistant", "", tool_calls=[call]), result, ANSWER]
    example = prepare(load_data([{"messages": messages}]), processor).dataset[-1]
    assert example["input_ids"] == as_at_inference(processor, messages)["input_ids"][0].tolist()


def test_a_path_starts_at_the_real_folder_of_its_file_in_every_column(processor):
    saved(1, name="images/a.png"), saved(0, name="store/images/a.png"), Path("store/notes").mkdir()
    Path("notes").symlink_to("store/notes")
    earlier = asking(["../images/a.png", ASK], "A ferry.")["messages"]
    write_jsonl(
        "notes/rows.jsonl",
        [chat("Sure?", "Yes.") | {"history": earlier}, chat(ASK, "A") | {"image": "..\\images\\a.png"}],
    )
    for example in prepare(load_data("notes/rows.jsonl"), processor).dataset:
        assert [decoded_image(image.file).tobytes() for image in images_in(example)] == [noise(0).tobytes()]


def test_a_drawing_on_a_clear_ground_and_16_bits_of_grey_keep_their_content():
    drawing = Image.new("RGBA", (4, 4))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    grey = Image.fromarray(np.array([[0, 65535], [32768, 0]], np.uint16))
    for image in (drawing, grey):
        image.save("a.png")
        for source in (image, "a.png"):
            assert np.asarray(decoded_image(inspect_image(source)))[0, :2, 0].tolist() == [0, 255]
    assert decoded_image(inspect_image(grey)).getpixel((0, 1)) == (128, 128, 128)


@given(st.sampled_from(["JPEG", "WEBP", "AVIF", "PNG", "TIFF"]), st.integers(0, 400), st.integers(0, 255))
def test_a_damaged_image_is_read_or_is_a_bad_row(kind, place, byte):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(0).save(buffer := io.BytesIO(), kind, exif=exif)
    data = bytearray(buffer.getvalue())
    data[place % len(data)] = byte
    with contextlib.suppress(BadRow):
        assert decoded_image(file := require_pixels(inspect_image(bytes(data)))).size == file.size


def test_a_tools_result_that_is_data_about_an_image_stays_text():
    result = [{"type": "image", "title": "Pier", "url": "https://example.invalid/a.png"}]
    messages = [
        say("user", "Find."),
        say("assistant", "", tool_calls=[call({})]),
        say("tool", result),
        say("assistant", "It."),
    ]
    tok = chatml_tokenizer()
    assert json.dumps(result) in tok.decode(prepare(load_data([{"messages": messages}]), tok).dataset[0]["input_ids"])


@pytest.mark.parametrize(
    ("row", "ignored", "message"),
    [
        (chat(ASK, "A") | {"file_name": "a.JPG"}, "file_name", "--dataset_columns file_name=image"),
        (chat(ASK, "A") | {"photo": noise(0)}, "photo", "'photo' seems to hold images"),
        (chat(f"<image>\n{ASK}", "A"), "images", "Row 0 has an <image> mark, and no row has an image"),
    ],
)
def test_a_model_that_sees_is_not_trained_blind(row, ignored, message):
    with pytest.raises(DataError, match=message):
        trainer([row], *seeing())
    assert (
        trainer([row], *seeing(), ignore_columns=[ignored]).train_dataset[0]
        == trainer([chat(ASK, "A")], *seeing()).train_dataset[0]
    )
    assert trainer([row]).data_reports["train"].rows_kept == 1


def test_captions_alone_are_told_that_a_question_is_missing():
    with pytest.raises(DataError, match="the prompt may be a fixed question"):
        load_data([{"image": "a.png", "caption": "A pier."}])
