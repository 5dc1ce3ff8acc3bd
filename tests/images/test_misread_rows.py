"""Rows whose images would be lost or spoiled without a word, and their ordinary look-alikes."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import call, chat, dataset, prepare, say, trainer, write_jsonl
from PIL import Image
from vision_models import saved, seeing
from vocabularies import chatml_tokenizer

from trl_ext import DataError, load_data
from trl_ext.errors import BadRow
from trl_ext.images import decoded_image, inspect_image

PLAIN = [chat(f"Is ferry {n} in?", "Yes.") for n in range(1100)]


def with_part(**part):
    return {
        "messages": [
            say("user", [{"type": "image"} | part, {"type": "text", "text": "Which?"}]),
            say("assistant", "A."),
        ]
    }


def with_result(result):
    calling = say("assistant", "", tool_calls=[call({})])
    return {"messages": [say("user", "Look."), calling, say("tool", result), say("assistant", "A.")]}


@pytest.mark.parametrize("key", ["value", "content"])
def test_a_part_that_holds_a_mark_or_nothing_takes_the_columns_image(key):
    rows = [with_part(**{key: held}) | {"images": [saved(0)]} for held in ("", "<image>")]
    assert prepare(load_data(rows), seeing()[0]).report.images == 2


@pytest.mark.parametrize("key", ["value", "content"])
def test_a_tools_result_is_an_image_if_it_names_a_file_and_else_text(key):
    pictured, described = (with_result([{"type": "image", key: held}]) for held in (saved(0), "A pier at dawn"))
    assert prepare(load_data([pictured]), seeing("qwen3_5")[0]).report.images == 1
    tok = chatml_tokenizer()
    assert "A pier at dawn" in tok.decode(prepare(load_data([described]), tok).dataset[0]["input_ids"])


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (with_part(image="0.png", resized_height=28, resized_width=28), "resized_height"),
        (with_part(max_pixels=784) | {"images": ["0.png"]}, "max_pixels"),
        (with_part(type="image_url", image_url={"url": "0.png", "min_pixels": 784}), "min_pixels"),
        (with_result([{"type": "image", "image": "0.png", "max_pixels": 784}]), "max_pixels"),
    ],
)
def test_a_size_set_on_an_image_part_is_refused(row, name):
    saved(0)
    with pytest.raises(DataError, match=f"rows.jsonl:1.*sets {name}.*processor_init_kwargs"):
        load_data(write_jsonl("rows.jsonl", [row]))


def test_a_size_that_only_describes_the_image_or_is_null_is_no_setting():
    rows = [with_part(image=saved(0), width=40, height=24, max_pixels=None)]
    assert prepare(load_data(rows), seeing()[0]).report.images == 1


@pytest.mark.parametrize(
    ("question", "answer", "mark"),
    [("Find the ferry.", "It is at <bbox><bbox>.", "<bbox>"), ("Find <ref-object>.", "Left.", "<ref-object>")],
)
def test_a_grounding_placeholder_is_refused(question, answer, mark):
    row = chat(f"<image>{question}", answer) | {
        "images": [saved(0)],
        "objects": {"ref": ["ferry"], "bbox": [[1, 2, 8, 9]]},
    }
    for load in (load_data, dataset):
        with pytest.raises(DataError, match=f"placeholder {mark}.*write .* 'objects' into the text"):
            prepare(load([row]), seeing()[0])


@pytest.mark.parametrize(
    "answer", ["<bbox>[1, 2, 8, 9]</bbox>", "<bbox> (1, 2, 8, 9)", "<bbox>none</bbox>", "No ferry."]
)
def test_a_box_that_is_written_out_is_trained(answer):
    row = chat("Answer with a <bbox> tag.", answer) | {"images": [saved(0)]}
    assert prepare(load_data([row]), seeing()[0]).report.rows_kept == 1


@pytest.mark.parametrize("place", [0, 150, 1050])
@pytest.mark.parametrize(
    ("question", "words"),
    [
        ("<image>\nWhich?", "an <image> mark"),
        ("Picture 1: <img>photos/pier.jpg</img>\nWhere is <ref>the ferry</ref>?", "an image's path between <img> tags"),
        ("<img>https://example.invalid/photos/17</img>Which?", "an image's path between <img> tags"),
    ],
)
def test_a_mark_without_an_image_is_refused_in_any_row(question, words, place):
    rows = [*PLAIN[:place], chat(question, "A.")]
    with pytest.raises(DataError, match=f"Row {place} has {words}.*column named 'image'.*ignore_columns"):
        trainer(load_data(write_jsonl("rows.jsonl", rows)), *seeing())
    if not place:
        assert trainer(rows, *seeing(), ignore_columns=["images"]).data_reports["train"].rows_kept == 1


def test_a_column_of_images_that_starts_late_is_refused():
    rows = [row | {"photo": None} for row in PLAIN] + [chat("Which?", "A.") | {"photo": "pier.jpg"}]
    with pytest.raises(DataError, match="'photo' seems to hold images"):
        trainer(rows, *seeing())


def test_markup_in_a_text_dataset_is_trained():
    rows = [
        chat('Why is <img src="pier.png"> not shown?', "Check the path."),
        chat("Is <img></img> or <img>a pier</img> valid?", "No."),
        chat("Parse <item><img>pier.png</img></item>", "It has one image."),
        chat("What is SVG's <image> element for?", "Bitmaps, as in <img>pier.png</img> or <bbox>."),
    ]
    assert trainer(rows, *seeing()).data_reports["train"].rows_kept == 4


def colour_png(values):
    """Pillow reads 16 bits of colour, and doesn't write them."""
    lines = b"".join(b"\0" + line.repeat(3).astype(">u2").tobytes() for line in values)
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 2, 2, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(lines), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def sixteen_bit_images(highest):
    grey = Image.fromarray(values := np.array([[highest, 0], [0, highest // 2]], np.uint16))
    grey.save("grey.png"), grey.save("grey.tiff"), Path("colour.png").write_bytes(colour_png(values))
    return [grey, "grey.png", "grey.tiff", Path("grey.png").read_bytes(), "colour.png"]


@pytest.mark.parametrize("highest", [255, 1023, 4095])
def test_few_bits_in_a_16_bit_file_are_refused_by_the_header_check(highest):
    for source in sixteen_bit_images(highest):
        with pytest.raises(BadRow, match="nearly black; scale"):
            inspect_image(source)


def test_a_dim_16_bit_image_a_black_one_and_a_dark_8_bit_one_are_read():
    for source in sixteen_bit_images(8192):
        assert decoded_image(inspect_image(source)).getpixel((0, 0)) == (32, 32, 32)
    for image in (Image.new("I;16", (2, 2)), Image.new("RGB", (2, 2), (3, 3, 3))):
        assert decoded_image(inspect_image(image)).size == (2, 2)


def test_a_box_that_a_question_takes_from_objects_is_refused():
    row = chat("<image>What is in <bbox>?", "A ferry.") | {"images": [saved(0)], "objects": {"bbox": [[1, 2, 8, 9]]}}
    with pytest.raises(DataError, match="rows.jsonl:1.*placeholder <bbox>"):
        load_data(write_jsonl("rows.jsonl", [row]))


def test_a_mark_is_refused_in_a_stream_in_held_out_rows_and_beside_rows_with_images():
    marked, tagged = chat("<image>Which?", "A."), chat("<img>pier.jpg</img>Which?", "A.")
    with pytest.raises(DataError, match="eval row 0 has an <image> mark"):
        trainer(PLAIN[:2], *seeing(), [marked])
    with pytest.raises(DataError, match="row 150 has an <image> mark"):
        list(prepare(dataset([*PLAIN[:150], marked]).to_iterable_dataset(), seeing()[0]).dataset)
    with pytest.raises(DataError, match="row 1.* between <img> tags"):
        prepare(load_data([with_part(image=saved(0)), tagged]), seeing()[0])
