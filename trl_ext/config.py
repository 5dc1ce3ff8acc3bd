"""`SFTConfig`: TRL's, with our options."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import trl
from transformers.utils import is_torch_xla_available

from trl_ext.core import AUTO, AUTO_PACK_LENGTH, CHOICES, Row, Settings, as_names, as_size, resolved_template
from trl_ext.errors import require_choice, require_positive

CHECKPOINT_MINUTES = 30.0
_SAMPLERS = trl.SFTConfig.__dataclass_fields__["train_sampling_strategy"].metadata["choices"]


class UnsetLength(int):
    """The default of `max_length`. To code that needs a number, such as TRL's own trainer, it is the size of a pack."""

    is_unset = True

    def __repr__(self) -> str:
        return repr(AUTO)

    def __str__(self) -> str:
        return int.__repr__(self)


class UnsetCheckpointing(int):
    """The default of `activation_checkpointing`. To code that doesn't plan its memory, it is on, as in TRL."""

    is_unset = True

    def __repr__(self) -> str:
        return "None"


class UnsetRate(float):
    """The default of `learning_rate`. It is TRL's, unless the trainer finds that it trains an adapter."""


torch.serialization.add_safe_globals([UnsetRate])  # TRL's own trainer saves it in the optimizer's state


def without_secrets(options: Row) -> Row:
    return {name: value for name, value in options.items() if name not in ("hub_token", "token", "use_auth_token")}


def _lacks_bfloat16() -> bool:
    """Before Ampere, torch emulates it, and the backward pass of attention fails in it."""
    return torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)


def _option(name: str, help: str) -> Any:
    choices = {"choices": list(CHOICES[name])} if name in CHOICES else {}
    return field(default=getattr(Settings, name), metadata={"help": help, **choices})


def _as_mapping(shares: dict[str, float] | str | None) -> dict[str, float] | str | None:
    """Text that can't be read is left for `Settings` to refuse."""
    if isinstance(shares, str):
        with suppress(ValueError):
            pairs = (pair.rsplit("=", 1) for pair in shares.split(","))
            return json.loads(shares) if shares.startswith("{") else {name.strip(): float(n) for name, n in pairs}
    return {str(name): share for name, share in shares.items()} if isinstance(shares, dict) else shares


@dataclass
class SFTConfig(trl.SFTConfig):
    """Every option of `trl.SFTConfig`, and those below. Wrong or contradictory values fail here, not at step 1."""

    _VALID_DICT_FIELDS = [*trl.SFTConfig._VALID_DICT_FIELDS, "processor_init_kwargs"]

    # Reading the rows
    ignore_columns: list[str] | None = _option("ignore_columns", "Columns that are not read, whatever their names.")
    system_prompt: str | None = _option("system_prompt", "Opens each conversation that has no system message.")
    on_bad_rows: str = _option("on_bad_rows", "Whether a malformed row stops the run, or is skipped and counted.")
    on_duplicates: str = _option("on_duplicates", "Whether rows with equal tokens and labels are counted or dropped.")
    eval_fraction: float | None = _option(
        "eval_fraction", "Hold out this fraction of the training rows for evaluation, chosen by the seed."
    )
    hold_out_by: str | None = _option(
        "hold_out_by", "Whether rows with the same prompt stay on one side of eval_fraction's split, as they do unset."
    )

    processor_init_kwargs: dict[str, Any] | str | None = field(
        default=None,
        metadata={"help": "For rows with images, settings of the processor, such as the size it scales to."},
    )

    # Labels
    assistant_only_loss: bool | None = field(
        default=None,
        metadata={
            "help": "Train only the assistant's turns. Unset, that holds for all data that has turns.",
            "nargs": "?",  # the flag may stand alone, as in TRL
            "const": True,
        },
    )
    train_on_turns: str = _option("train_on_turns", "Which of the assistant's turns are trained.")
    response_template: str | None = _option("response_template", "Train what follows the last occurrence of this text.")
    instruction_template: str | None = _option(
        "instruction_template", "The text that opens a user's turn. With it, every response is trained."
    )
    unroll_reasoning: bool = _option(
        "unroll_reasoning", "Make several examples of a chat where one can't show each answer as at inference."
    )
    sanitize_control_tokens: bool | None = _option(
        "sanitize_control_tokens",
        "Tokenize control tokens that a message quotes as plain text. Unset, those that would end an answer are.",
    )
    on_unrendered: str | None = _option(
        "on_unrendered", "Whether tools, reasoning or a system prompt that the template never writes stop the run."
    )
    max_masked_fraction: float = _option(
        "max_masked_fraction", "Stop before training if more than this fraction of the rows has no token to train on."
    )
    tokenizer_engine: str = _option(
        "tokenizer_engine", "auto uses fastokens where it pays and gives the same ids; tokenizers never does."
    )

    # Length and packing
    max_length: int | None = field(
        default=UnsetLength(AUTO_PACK_LENGTH),
        metadata={
            "help": "The most tokens in an example or a pack. Unset ('auto'), nothing is cut: a chat stays whole up to "
            "the model's context, and plain documents and packs have up to 2,048 tokens. None sets no limit at all."
        },
    )
    overlong_strategy: str = _option(
        "overlong_strategy", "What happens to an example longer than max_length. split_turns cuts between exchanges."
    )
    min_tokens: int | None = _option("min_tokens", "Drop rendered examples with fewer tokens than this.")
    max_tokens: int | None = _option("max_tokens", "Drop rendered examples with more tokens than this.")
    packing_strategy: str = _option(
        "packing_strategy",
        "bfd (or binpack) fills packs best; bfd_split also splits overlong rows; sequential keeps the order of the "
        "rows; wrapped joins all rows and cuts anywhere; shared_prefix joins rows that share a prefix.",
    )
    # Unset by default, so that asking for "random" can be told from not asking.
    train_sampling_strategy: str | None = field(
        default=None,
        metadata={"help": "The sampler: random, unless packing_strategy is sequential.", "choices": _SAMPLERS},
    )

    # Weights and mixtures
    weight_column: str | None = _option("weight_column", "The column that holds each row's weight in the loss.")
    prompt_loss_weight: float = _option(
        "prompt_loss_weight", "The weight of the tokens that answer-only loss would mask."
    )
    loss_reduction: str = _option("loss_reduction", "Whether each token counts alike in the loss, or each example.")
    source_column: str | None = _option("source_column", "The column that names each row's source.")
    source_shares: dict[str, float] | str | None = _option(
        "source_shares", "Each source's share of the trained tokens: a=0.8,b=0.2, or a mapping."
    )
    on_source_end: str = _option("on_source_end", "Whether a source below its share repeats, or ends the epoch.")

    # The step
    learning_rate: float = field(
        default=UnsetRate(trl.SFTConfig.learning_rate),
        metadata={
            "help": "The peak learning rate. Unset, 2e-5, or for an adapter a rate that suits the model's width."
        },
    )
    share_prefixes: bool = field(
        default=True, metadata={"help": "Fold each batch: skip its padding, and compute a shared prefix once."}
    )
    per_document_attention: bool = field(
        default=True,
        metadata={"help": "Under SDPA, attend within each document of a pack instead of building a dense mask."},
    )
    memory_limit: str | None = field(
        default=None, metadata={"help": "What one process may use, such as 24GiB. Unset, what its device has free."}
    )
    check_packing_isolation: bool = field(
        default=True, metadata={"help": "Refuse to pack for a model that lets the documents of a pack see each other."}
    )
    train_unlearned_tokens: bool = field(
        default=True,
        metadata={"help": "With LoRA, also train the embedding rows of tokens that the base never learned."},
    )

    # The run
    upcast_trainable_weights: bool = field(
        default=True,
        metadata={"help": "Keep trained weights in float32."},
    )
    checkpoint_minutes: float | None = field(
        default=CHECKPOINT_MINUTES,
        metadata={"help": "The most time between two checkpoints."},
    )

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict() | {"max_length": Settings.from_args(self).max_length}
        values["learning_rate"] = float(self.learning_rate)
        if isinstance(values["model_init_kwargs"], dict):
            values["model_init_kwargs"] = without_secrets(values["model_init_kwargs"])
        if isinstance(self.activation_checkpointing, UnsetCheckpointing):
            values |= {"activation_checkpointing": None, "gradient_checkpointing": None}
        return values

    def __post_init__(self) -> None:
        if self.max_length == AUTO:
            self.max_length = UnsetLength(AUTO_PACK_LENGTH)
        if "loss/" in (self.metric_for_best_model or "") and self.greater_is_better is None:  # type: ignore[has-type]
            self.greater_is_better = False  # transformers knows a loss only by the end of its name
        if self.chat_template_path:
            self.chat_template_path: str = resolved_template(self.chat_template_path)
        self.source_shares = _as_mapping(self.source_shares)
        if isinstance(self.ignore_columns, str | tuple):
            self.ignore_columns = as_names(self.ignore_columns)
        if self.packing_strategy == "binpack":
            self.packing_strategy = "bfd"
        if self.train_sampling_strategy is None:
            self.train_sampling_strategy = "sequential" if self.packing_strategy == "sequential" else "random"
        require_choice("train_sampling_strategy", self.train_sampling_strategy, _SAMPLERS)
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
            require_positive(name, getattr(self, name))
        if not (self.checkpoint_minutes is None or self.checkpoint_minutes >= 0):
            raise ValueError(
                f"checkpoint_minutes={self.checkpoint_minutes!r} is not valid. Give a number from 0 up, or None."
            )
        if not torch.accelerator.is_available() and not is_torch_xla_available():
            self.use_cpu = True
            self.bf16 = bool(self.bf16)  # type: ignore[has-type]  # TRL's default is slow or fails on most CPUs
        elif self.bf16 is None and not self.use_cpu and _lacks_bfloat16():
            self.bf16 = False
            self.fp16: bool = True
        if self.memory_limit is not None:
            as_size("memory_limit", self.memory_limit)
        if isinstance(self.gradient_checkpointing, UnsetCheckpointing):  # type: ignore[has-type]  # as in a copy
            self.gradient_checkpointing = None
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:  # type: ignore[has-type]
            self.activation_checkpointing = UnsetCheckpointing(True)
        super().__post_init__()

        settings = Settings.from_args(self)
        if self.eval_packing and self.max_length is None:
            raise ValueError("eval_packing needs max_length, the size of a pack. Set it, or leave it unset.")
        if settings.strategy.shares and not (self.share_prefixes and self.per_document_attention):
            raise ValueError(
                "packing_strategy='shared_prefix' makes packs that only fit once they are folded, so it needs "
                "share_prefixes and per_document_attention. Leave those on, or use packing_strategy='bfd'."
            )
        if settings.keeps_order and (self.train_sampling_strategy != "sequential" or not self.dataloader_in_order):
            raise ValueError(
                "packing_strategy='sequential' keeps the order of the rows, so train_sampling_strategy must be "
                f"'sequential' or unset (it is {self.train_sampling_strategy!r}), and dataloader_in_order must be True."
            )
