"""Every image-text architecture that builds at a tiny size: two steps are the model's own, folded or not.

Too slow for `make test`, and most processors need torchvision: `make image-architectures` runs it.
"""

import copy
import inspect
import re
import warnings

import pytest
import torch
import transformers
from architectures import SIZE_OF, shrunk
from folds import SGD
from helpers import trainer
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES
from vision_models import as_at_inference, asking, row_by_row, saved
from vocabularies import small_tokenizer

from trl_ext import load_data
from trl_ext.errors import DataWarning

RATE = 0.01
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}<|eos|>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
SIZES = SIZE_OF | {"vocab_size": 1024, "vocab_size_per_layer_input": 1024, "max_position_embeddings": 4096, "depth": 2}
SIZES |= dict.fromkeys(("out_hidden_size", "embed_dim", "projection_dim", "projector_hidden_size"), 32) | {
    "num_heads": 4
}
SIZES |= dict.fromkeys(("num_hidden_layers", "num_layers"), 2)
SIZES |= {"image_size": 64, "vision_output_dim": 192}
# What the defaults of a config, and of its vision tower, leave open or in conflict with the processor's.
SETTINGS = {
    **dict.fromkeys(("gemma3", "shieldgemma2"), ({"mm_tokens_per_image": 4}, {})),
    **dict.fromkeys(("qwen2_5_vl", "exaone4_5", "hyperclovax_vision_v2"), ({}, {"window_size": 112})),
    **dict.fromkeys(
        ("llava_next", "llava_next_video", "llava_onevision"),
        ({"image_grid_pinpoints": [[64, 128]]}, {"patch_size": 16}),
    ),
    **dict.fromkeys(("idefics3", "smolvlm"), ({}, {"patch_size": 16})),
    **dict.fromkeys(("aya_vision", "cohere2_vision", "llama4", "mllama", "paligemma"), ({}, {"patch_size": 16})),
    "internvl": ({}, {"image_size": [64, 64], "patch_size": [16, 16]}),
}
SEQUENCE_LENGTHS = {"gemma3": 4, "idefics3": 4, "smolvlm": 4, "internvl": 4, "paligemma": 16, "llava_onevision": 16}


def named(table, architecture, kind):
    """The class that transformers lists, or else the one that is named like the processor."""
    found = table.get(architecture) or table.get(architecture.removesuffix("_moe"))
    found = found.get("torchvision") if isinstance(found, dict) else found
    return getattr(transformers, found or PROCESSOR_MAPPING_NAMES[architecture].replace("Processor", kind))


def processor_of(architecture, config):
    """The real processor, on a small vocabulary with the tokens that its code names."""
    kind = getattr(transformers, PROCESSOR_MAPPING_NAMES[architecture])
    source, tok = (
        "".join(inspect.getsource(each) for each in kind.__mro__ if ".models." in each.__module__),
        small_tokenizer(""),
    )
    spelled = re.findall(r"""["'](<[\w|/-]+>|\[[A-Z_]+\])["']""", source)
    names = set(re.findall(r"""tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b""", source)) - {
        "bos_token",
        "eos_token",
        "pad_token",
    }
    own = {name: f"<{name}>" for name in sorted(names) if not name.startswith("add_")}
    tok.add_special_tokens({"pad_token": "<|bos|>", "extra_special_tokens": sorted({*spelled, *own.values()})})
    tok._set_model_specific_special_tokens(own)
    eye = getattr(config, "vision_config", config)
    known = {name: value for name, value in (vars(eye) | vars(config)).items() if isinstance(value, int | str)}
    known["image_size"] = 64
    known |= {
        "merge_size": known.get("spatial_merge_size"),
        "num_additional_image_tokens": int("clip" in eye.model_type),
    }
    images = named(IMAGE_PROCESSOR_MAPPING_NAMES, architecture, "ImageProcessor")()
    for name in ("patch_size", "merge_size", "temporal_patch_size"):
        if isinstance(getattr(images, name, None), int) and known.get(name):
            setattr(images, name, known[name])
    for name in ("do_image_splitting", "crop_to_patches"):
        if getattr(images, name, False):
            setattr(images, name, False)
    for size in (getattr(images, name, None) for name in ("size", "crop_size", "max_image_size")):
        for side in ("height", "width", "shortest_edge") if isinstance(known.get("image_size"), int) and size else ():
            if size.get(side) and not size.get("longest_edge"):
                size[side] = known["image_size"]
    for name in ("image_grid_pinpoints", "max_image_size"):
        if hasattr(images, name):
            setattr(images, name, getattr(config, name, {"longest_edge": 64}))
    known |= dict.fromkeys(
        ("image_seq_len", "image_seq_length", "num_image_tokens"), SEQUENCE_LENGTHS.get(architecture)
    )
    images.image_seq_length = known["image_seq_length"] or getattr(images, "image_seq_length", None)
    known["img_size"] = 64
    parts = {"tokenizer": tok, "image_processor": images}
    if "video_processor" in kind.get_attributes():
        parts["video_processor"] = named(VIDEO_PROCESSOR_MAPPING_NAMES, architecture, "VideoProcessor")()
    if "feature_extractor" in kind.get_attributes():
        parts["feature_extractor"] = transformers.WhisperFeatureExtractor()
    taken = set(inspect.signature(kind).parameters) & {
        "patch_size",
        "vision_feature_select_strategy",
        "num_additional_image_tokens",
        "spatial_merge_size",
        *("image_seq_len", "image_seq_length", "num_image_tokens", "img_size"),
    }
    processor = kind(**parts, **{name: known[name] for name in taken if known.get(name) is not None})
    mark = "".join(
        str(getattr(processor, name, "")) for name in ("vision_start_token", "image_token", "vision_end_token")
    )
    processor.chat_template = tok.chat_template = TEMPLATE.replace("IMAGE", mark)
    return processor


def tiny(architecture, rows):
    kind = transformers.CONFIG_MAPPING[architecture]
    for sizes in (SIZES, {name: size for name, size in SIZES.items() if "layer" not in name and name != "depth"}):
        try:
            own, of_the_tower = SETTINGS.get(architecture, ({}, {}))
            arguments = shrunk(kind(vision_config={}) if "gemma4" in architecture else kind(), sizes) | own
            arguments.get("vision_config", {}).update(of_the_tower)
            config = kind(**arguments)
            text = config.get_text_config()
            if (
                "mrope_section" in (rope := getattr(text, "rope_parameters", None) or {})
                or "qwen" in architecture
                or "glm" in architecture
            ):
                rope |= {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
            processor = processor_of(architecture, config)
            ids = as_at_inference(processor, rows[0]["messages"])["input_ids"][0]
            assert len(ids) < 1500, "its images are large"
            ids, text.pad_token_id = ids[ids >= processor.tokenizer.vocab_size], processor.tokenizer.pad_token_id
            for name in [name for name in vars(config) if re.fullmatch(r"\w+_token_(id|index)", name)]:
                own = getattr(processor, name.replace("index", "id"), None)
                is_image = name.startswith("image_token")
                setattr(
                    config, name, int(ids.bincount().argmax()) if is_image else own if isinstance(own, int) else 1000
                )
            with torch.device("meta"):
                size = transformers.AutoModelForImageTextToText.from_config(copy.deepcopy(config)).num_parameters()
            assert size < 4e7, "it is large"
            torch.manual_seed(0)
            model = transformers.AutoModelForImageTextToText.from_config(config)
            for weight in model.parameters():  # a projector that starts at zero would hide every image
                if weight.ndim > 1 and not weight.any():
                    torch.nn.init.normal_(weight, std=0.02)
            inputs = as_at_inference(processor, rows[0]["messages"])
            assert "last_hidden_state" in model.base_model(**inputs), "TRL can't train it"
            return processor, model, row_by_row(processor, copy.deepcopy(model), rows, RATE)
        except Exception as error:
            failure = error
    pytest.skip(f"{architecture} can't be built or run at this size: {failure!r:.150}")


@pytest.mark.parametrize("architecture", MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
def test_two_steps_are_the_models_own(architecture):
    warnings.simplefilter("ignore")
    a, b = saved(0, (120, 90)), saved(1, (120, 90))
    rows = [asking([a, "What?"], "A ferry."), asking([b, "What?"], "A ferry."), asking([a, "And ", b], "Two.")]
    processor, model, (losses, weights) = tiny(architecture, rows)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    options = SGD | {"learning_rate": RATE, "packing": True, "max_length": 4096, "activation_checkpointing": False}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            built = trainer(load_data(rows), processor, model, **options)
            built.train()
        except ValueError as refusal:
            assert "laid out in advance" in str(refusal) or "same outputs" in str(refusal)
            return print(f"\n{architecture}: refused: {refusal}")
    said = [str(each.message) for each in caught if each.category is DataWarning and "sharing" in str(each.message)]
    print(f"\n{architecture}: {f'falls back: {said[0]}' if said else 'folds'}")
    assert [entry["loss"] for entry in built.state.log_history if "loss" in entry] == pytest.approx(losses, abs=1e-4)
    ours, own = (
        torch.cat([(each[name] - before[name]).flatten() for name in before])
        for each in (dict(model.named_parameters()), weights)
    )
    assert (ours - own).norm() <= 2e-3 * own.norm()
