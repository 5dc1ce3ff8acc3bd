"""Tiny models that see images, each with its real processor and template, and the slow way to train them."""

import copy
import inspect
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from helpers import say
from PIL import Image
from tokenizers.processors import TemplateProcessing
from transformers import Qwen3VLProcessor
from vocabularies import small_tokenizer, template, tiny_model

FAMILIES = ("idefics3", "llava", "qwen3_5", "gemma3")
EYE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
EYE |= {"image_size": 16, "initializer_range": 0.1}


class QwenProcessor(Qwen3VLProcessor):
    """Qwen's own, less its part for videos, which needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None, **_):
        self.image_token, self.image_token_id = "<|image_pad|>", tokenizer.convert_tokens_to_ids("<|image_pad|>")
        self.vision_start_token, self.vision_end_token = "<|vision_start|>", "<|vision_end|>"
        self.video_token = "<|video_pad|>"
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)

    @classmethod
    def get_attributes(cls):
        return [name for name in inspect.signature(cls).parameters if name in ("image_processor", "tokenizer")]


def _tokenizer(name, eos, *tokens, **named):
    tok = small_tokenizer(template(name))
    tok.add_special_tokens(
        {"eos_token": eos, "pad_token": "<|eos|>", "extra_special_tokens": [*tokens, *named.values()]}
    )
    tok._set_model_specific_special_tokens(named)
    return tok


def _text(tok, architecture, **sizes):
    return tiny_model(tok, architecture, initializer_range=0.1, **sizes).config


@cache
def _built(family):
    if family == "idefics3":
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
        tok = _tokenizer("idefics3", "<end_of_utterance>", "<global-img>", *tiles)
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 16})
        processor = transformers.Idefics3Processor(images, tok, image_seq_len=4, chat_template=tok.chat_template)
        sizes = {"text_config": _text(tok, "llama"), "vision_config": EYE, "image_token_id": processor.image_token_id}
        sizes["pad_token_id"] = tok.pad_token_id
    elif family == "llava":
        tok = _tokenizer("llava_next", "</s>", "<image>")
        bos = [(tok.bos_token, tok.bos_token_id)]  # as in Llama's tokenizer, and the template writes none
        tok.backend_tokenizer.post_processor = TemplateProcessing(single=f"{tok.bos_token} $A", special_tokens=bos)
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        processor = transformers.LlavaProcessor(
            images, tok, 4, "default", tok.chat_template, num_additional_image_tokens=1
        )
        sizes = {"text_config": _text(tok, "llama"), "image_token_index": processor.image_token_id}
        sizes |= {"vision_config": transformers.CLIPVisionConfig(**EYE), "vision_feature_layer": -1}
    elif family == "gemma3":
        named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        tok = _tokenizer("gemma3", "<end_of_turn>", **named)
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        processor = transformers.Gemma3Processor(images, tok, tok.chat_template, image_seq_length=4)
        text = _text(tok, "gemma3_text", sliding_window=10, layer_types=["sliding_attention", "full_attention"])
        sizes = {"text_config": text, "vision_config": EYE, "mm_tokens_per_image": 4}
        sizes |= {f"{name}_index": tok.convert_tokens_to_ids(token) for name, token in named.items()}
    else:
        tok = _tokenizer("qwen3_5_nothink", "<|im_end|>", "<think>", "</think>")
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 1536})
        if transformers.utils.is_torchvision_available():
            processor = Qwen3VLProcessor(images, tok, transformers.Qwen3VLVideoProcessor(), tok.chat_template)
        else:
            processor = QwenProcessor(images, tok, tok.chat_template)
        rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
        eye = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "patch_size": 4}
        eye |= {"out_hidden_size": 32, "num_position_embeddings": 16, "initializer_range": 0.1}
        sizes = {"text_config": _text(tok, "qwen3_5_text", rope_parameters=rope).to_dict(), "vision_config": eye}
        sizes["image_token_id"] = processor.image_token_id
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(family, **sizes))
    if family == "gemma3":  # it starts at zero, and would hide every image
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    return processor, model


def seeing(family="idefics3"):
    """A processor and a model of the test's own."""
    return copy.deepcopy(_built(family))


def noise(seed, size=(40, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)).resize(size)


def saved(seed, size=(40, 24), name=None):
    path = Path(name or f"{seed}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    noise(seed, size).save(path)
    return str(path)


def asking(*turns):
    """A row whose turns alternate. A turn is a text, or a list of texts and of images' paths."""

    def part(item):
        return {"type": "image", "path": item} if item.endswith(".png") else {"type": "text", "text": item}

    listed = [turn if isinstance(turn, list) else [turn] for turn in turns]
    return {"messages": [say(("user", "assistant")[n % 2], list(map(part, turn))) for n, turn in enumerate(listed)]}


def sharing_images():
    a, same_size, tall = saved(0), saved(1), saved(2, (18, 45))
    return [
        asking([a, "What is it?"], "A ferry."),
        asking([same_size, "What is it?"], "A ferry."),  # the same text under another image
        asking([a, "What colour is it?"], "Red and white."),
        asking(["Compare ", tall, "with ", a], "The first is taller."),
        asking("And without an image?", "Then I can't say."),
        asking([a, "What is it?"], "A ferry.", [tall, "And this?"], "A lighthouse."),
    ]


def as_at_inference(processor, messages, prompt=False):
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": prompt}
    return processor.apply_chat_template(copy.deepcopy(messages), **options)


def row_by_row(processor, model, rows, rate, steps=2):
    """Plain SGD with the model's own forward pass: each answer alone, after its prompt as at inference."""
    stop, losses, examples = processor.tokenizer.eos_token_id, [], []
    for messages in (row["messages"] for row in rows):
        for end in range(2, len(messages) + 1, 2):
            inputs = as_at_inference(processor, messages[:end])
            ids, start = (
                inputs["input_ids"],
                as_at_inference(processor, messages[: end - 1], True)["input_ids"].shape[1],
            )
            examples.append((inputs, start, start + ids[0, start:].tolist().index(stop) + 1))
    for _ in range(steps):
        total = 0
        for inputs, start, end in examples:
            logits, targets = model.train()(**inputs).logits[0, start - 1 : end - 1], inputs["input_ids"][0, start:end]
            total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        (loss := total / sum(end - start for _, start, end in examples)).backward()
        torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], rate).step()
        model.zero_grad()
        losses.append(loss.item())
    return losses, {name: weight.detach() for name, weight in model.named_parameters()}
