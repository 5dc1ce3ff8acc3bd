"""An option's value is a plain value, and an unset one stays unset wherever the config goes."""

import copy
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from helpers import chat, dataset, numbered_chats, prepare
from peft import LoraConfig
from trl import TrlParser
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import SFTConfig, SFTTrainer

NAMES = ("max_length", "learning_rate", "activation_checkpointing", "gradient_checkpointing")


def through_yaml(config):
    values = yaml.safe_load(yaml.safe_dump({name: config.to_dict()[name] for name in NAMES[:3]}))
    return SFTConfig("out", **values)


COPIES = [
    lambda config: config,
    copy.copy,
    copy.deepcopy,
    replace,
    lambda c: pickle.loads(pickle.dumps(c)),
    through_yaml,
    lambda config: through_yaml(pickle.loads(pickle.dumps(config))),
]


def with_lora(config):
    tok, lora = chatml_tokenizer(), LoraConfig(target_modules="all-linear")
    return SFTTrainer(tiny_model(tok), config, None, dataset(numbered_chats(2)), None, tok, peft_config=lora)


def test_unset_values_are_plain_before_and_after_a_trainer():
    config = SFTConfig("out")
    assert yaml.safe_dump([getattr(config, name) for name in NAMES]).split()[1::2] == [
        "auto",
        "2.0e-05",
        "null",
        "null",
    ]
    with_lora(config)
    assert yaml.safe_dump([getattr(config, name) for name in NAMES]).split()[1::2] == ["auto", "0.001", "null", "null"]
    assert config.to_dict()["learning_rate"] == 1e-3  # as the loggers get it


@pytest.mark.parametrize("copied", COPIES)
def test_unset_values_survive_a_copy_and_equal_ones_that_were_set_stay_set(copied):
    unset = with_lora(copied(SFTConfig("out"))).args
    assert [getattr(unset, name) for name in NAMES[:3]] == ["auto", 1e-3, None]
    given = with_lora(copied(SFTConfig("out", max_length=None, learning_rate=2e-5, activation_checkpointing=True))).args
    assert [getattr(given, name) for name in NAMES[:3]] == [None, 2e-5, True]


def test_a_rate_that_is_set_later_is_kept_even_if_it_equals_the_default():
    config = SFTConfig("out")
    assert with_lora(replace(config, learning_rate=2e-5)).args.learning_rate == 2e-5
    config.learning_rate = 2e-5
    assert with_lora(config).args.learning_rate == 2e-5


def test_a_scripts_own_parser_leaves_them_unset_or_reads_numbers():
    def parsed(*flags):
        return TrlParser(SFTConfig).parse_args_and_config(["--output_dir", "out", *flags])[0]

    assert (parsed().max_length, with_lora(parsed()).args.learning_rate) == ("auto", 1e-3)
    Path("stored.yaml").write_text(yaml.safe_dump({name: parsed().to_dict()[name] for name in NAMES[:3]}))
    assert with_lora(parsed("--config", "stored.yaml")).args.learning_rate == 1e-3
    given = parsed("--max_length", "512", "--learning_rate", "2e-5")
    assert (given.max_length, with_lora(given).args.learning_rate) == (512, 2e-5)
    with pytest.raises(ValueError, match="max_length='long' is not valid"):
        parsed("--max_length", "long")


def test_auto_differs_from_none_and_from_the_size_of_a_pack():
    def lengths(row, **options):
        return [len(ids) for ids in prepare([row], chatml_tokenizer(), **options).dataset["input_ids"]]

    text, long_chat = {"text": "x" * 3000}, chat("Q", "x" * 3000)
    assert (len(lengths(text)), len(lengths(text, max_length=None))) == (2, 1)
    assert lengths(long_chat)[0] > 3000 and lengths(long_chat, max_length=2048) == [2048]
