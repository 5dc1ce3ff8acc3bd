"""Tiny bases on disk, runs on them, and the model in memory as the oracle."""

import torch
import transformers
from helpers import config, dataset, numbered_chats
from peft import LoraConfig
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import SFTTrainer

STEPS = {"max_steps": 4, "learning_rate": 1e-2, "per_device_train_batch_size": 2, "activation_checkpointing": False}
SAVING = {"save_strategy": "steps", "save_steps": 2}


def with_vision(architecture):
    """The multimodal class of Gemma 3 or Qwen3.5."""
    text = tiny_model(chatml_tokenizer(), f"{architecture}_text", initializer_range=0.1).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if architecture == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    more = {"mm_tokens_per_image": 4} if architecture == "gemma3" else {}
    sizes = transformers.AutoConfig.for_model(architecture, text_config=text, vision_config=vision, **more)
    return transformers.AutoModelForImageTextToText.from_config(sizes)


def save_base(model="llama", folder="base", **sizes):
    tok = chatml_tokenizer()
    model = tiny_model(tok, model, **{"initializer_range": 0.1} | sizes) if isinstance(model, str) else model
    model.save_pretrained(folder)
    tok.save_pretrained(folder)
    return folder


def lora(**options):
    return LoraConfig(**{"target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)


def build(model="base", adapter=None, rows=None, given=None, **options):
    given = {"train_dataset": dataset(rows or numbered_chats(8)), "peft_config": adapter} | (given or {})
    return SFTTrainer(model, config(**STEPS | options), **given)


def tune(*arguments, resume=None, **options):
    trainer = build(*arguments, **options)
    trainer.train(resume)
    trainer.save_model()
    return trainer


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=torch.arange(20, 60)[None], use_cache=False).logits.float()


def plain(folder):
    """As a user who has only transformers loads it."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder)
