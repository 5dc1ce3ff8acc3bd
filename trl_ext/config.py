"""`SFTConfig`: TRL's, with our options."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import trl
from transformers.utils import is_torch_xla_available

from trl_ext.core import AUTO, CHOICES, Row, Settings, as_names, as_size, is_weight, resolved_template
from trl_ext.errors import require_choice, require_positive
from trl_ext.legacy import PICKLED_CLASSES
from trl_ext.metrics import MetricOption, name_of, require_metric

CHECKPOINT_MINUTES = 30.0
_SAMPLERS = trl.SFTConfig.__dataclass_fields__["train_sampling_strategy"].metadata["choices"]
# A default learning rate is a plain float, since scripts hand it to their optimizers. What tells it from an equal rate
# that the user set is its identity: it is one of these very objects, which copies and `dataclasses.replace` pass on.
_DEFAULT_RATES = [float("2e-5")]
if TYPE_CHECKING:
    _Rate = float
    _Metric = MetricOption
else:  # argparse goes by the annotation, and must let "auto" through to `__post_init__`
    _Rate = float | str | None
    _Metric = str | None


def __getattr__(name: str) -> type:
    if name not in PICKLED_CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return PICKLED_CLASSES[name]


def without_secrets(options: Row) -> Row:
    return {name: value for name, value in options.items() if name not in ("hub_token", "token", "use_auth_token")}


def _lacks_bfloat16() -> bool:
    """Before Ampere, torch emulates it, and the backward pass of attention fails in it."""
    return torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)


def _option(name: str, help: str) -> Any:
    choices = {"choices": list(CHOICES[name])} if name in CHOICES else {}
    return field(default=getattr(Settings, name), metadata={"help": help, **choices})


def as_length(value: int | str | None) -> int | str | None:
    """Read `max_length`, which argparse hands over as text. Other text is left for `Settings` to refuse."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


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

    _VALID_DICT_FIELDS = [*trl.SFTConfig._VALID_DICT_FIELDS, "processor_init_kwargs", "chat_template_kwargs"]

    # Reading the rows
    ignore_columns: list[str] | None = _option("ignore_columns", "Columns that are not read, whatever their names.")
    system_prompt: str | None = _option("system_prompt", "Opens each conversation that has no system message.")
    on_bad_rows: str = _option("on_bad_rows", "Whether a malformed row stops the run, or is skipped and counted.")
    on_duplicates: str = _option("on_duplicates", "Whether rows with equal tokens and labels are counted or dropped.")
    eval_fraction: float | None = _option(
        "eval_fraction", "Hold out this fraction of the training rows for evaluation, chosen by prompt and seed."
    )
    hold_out_by: str | None = _option(
        "hold_out_by",
        "Unset, rows with the same prompt stay on one side of eval_fraction's split. row lets them part, and "
        "shared_answer holds out only rows whose answer a trained row has too.",
    )
    legacy_hold_out: bool | None = _option(
        "legacy_hold_out", "Choose evaluation rows as 0.2.0 did. The checkpoints and recipes that it stored set this."
    )
    prompt_as_chat: bool | None = _option(
        "prompt_as_chat", "Read a prompt and a completion that are text as one exchange, under the chat template."
    )
    read_columns_by_name: bool | None = _option(
        "read_columns_by_name", "Read columns as 0.2.0 did. The checkpoints and recipes that it stored set this."
    )

    processor_init_kwargs: dict[str, Any] | str | None = field(
        default=None,
        metadata={"help": "For rows with images, settings of the processor, such as the size it scales to."},
    )

    # Labels
    chat_template_kwargs: dict[str, Any] | str | None = _option(
        "chat_template_kwargs", "The chat template's options, such as enable_thinking, where a row doesn't set them."
    )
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
        "on_unrendered",
        "Whether tools, reasoning, a system prompt or a call's turn that the template can't write stop the run.",
    )
    on_bad_answers: str | None = _option(
        "on_bad_answers",
        "Whether a blank answer, one under an unknown role, or calls that nothing reads make a bad row.",
    )
    max_masked_fraction: float = _option(
        "max_masked_fraction", "Stop before training if more than this fraction of the rows has no token to train on."
    )
    tokenizer_engine: str = _option(
        "tokenizer_engine", "auto uses fastokens where it pays and gives the same ids; tokenizers never does."
    )

    # Length and packing
    max_length: int | str | None = field(
        default=AUTO,
        metadata={
            "help": "The most tokens in an example or a pack. With 'auto', nothing is cut: a chat stays whole up to "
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
    learning_rate: _Rate = field(
        default=_DEFAULT_RATES[0],
        metadata={
            "help": "The peak learning rate. Unset, 2e-5, or for an adapter one that suits the model's hidden size."
        },
    )
    share_prefixes: bool = field(
        default=True, metadata={"help": "Skip padding, and compute a prefix that sequences share only once."}
    )
    per_document_attention: bool = field(
        default=True,
        metadata={"help": "Under SDPA, attend within each sequence of a pack instead of building a dense mask."},
    )
    join_batches: bool = field(
        default=False,
        metadata={"help": "Where TRL's own step is taken, join an optimizer step's batches as far as they fit."},
    )
    memory_limit: str | None = field(
        default=None, metadata={"help": "What one process may use, such as 24GiB. Unset, what its device has free."}
    )
    check_packing_isolation: bool = field(
        default=True, metadata={"help": "Refuse to pack for a model that lets the sequences of a pack see each other."}
    )
    train_unlearned_tokens: bool = field(
        default=True,
        metadata={"help": "With LoRA, also train the embedding rows of tokens that the base never learned."},
    )

    # Replay
    replay_fraction: float | None = field(
        default=None,
        metadata={
            "help": "Keep the model as it was on unrelated prompts, by replaying this many of its own answers for each "
            "example, under a KL loss. 0 turns that off."
        },
    )
    replay_earlier_rows: bool = field(
        default=True, metadata={"help": "With replay, a run that continues another also replays that one's rows."}
    )

    # Evaluation
    metric: _Metric = field(
        default=None,
        metadata={
            "help": "Judge generated answers at each evaluation: auto, classes, json, tool_calls, number or text; or "
            "your own function of the prediction and the reference, or its name as FILE.py:FUNCTION."
        },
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

    @property
    def has_default_rate(self) -> bool:
        """Whether `learning_rate` is left to the trainer, which may have chosen it already."""
        return any(self.learning_rate is rate for rate in _DEFAULT_RATES)

    def set_default_rate(self, rate: float) -> None:
        """Set `learning_rate`, and leave the next trainer that gets this config free to choose again."""
        self.learning_rate = float(repr(rate))  # a new object
        _DEFAULT_RATES.append(self.learning_rate)

    def __getstate__(self) -> Row:
        return vars(self) | {"has_default_rate": self.has_default_rate}

    def __setstate__(self, state: Row) -> None:
        self.__dict__.update(state)
        was_default = self.__dict__.pop("has_default_rate", type(self.learning_rate) is PICKLED_CLASSES["UnsetRate"])
        if was_default and not self.has_default_rate:  # pickling made a new float
            rate = float(state["learning_rate"])
            _DEFAULT_RATES.append(rate)
            self.learning_rate = _DEFAULT_RATES[_DEFAULT_RATES.index(rate)]

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict() | {"metric": name_of(self.metric)}
        if self.learning_rate is _DEFAULT_RATES[0]:  # no trainer has chosen one yet
            values["learning_rate"] = AUTO
        if isinstance(values["model_init_kwargs"], dict):
            values["model_init_kwargs"] = without_secrets(values["model_init_kwargs"])
        return values

    def __post_init__(self) -> None:
        self.max_length = as_length(self.max_length)
        if self.learning_rate in (AUTO, None):
            self.learning_rate = _DEFAULT_RATES[0]
        elif isinstance(self.learning_rate, str):
            self.learning_rate = float(self.learning_rate)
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
        if self.replay_fraction is not None and not (is_weight(self.replay_fraction) and self.replay_fraction <= 1):
            raise ValueError(f"replay_fraction={self.replay_fraction!r} is not valid. Give a number from 0 to 1.")
        if not torch.accelerator.is_available() and not is_torch_xla_available():
            self.use_cpu = True
            self.bf16 = bool(self.bf16)  # type: ignore[has-type]  # TRL's default is slow or fails on most CPUs
        elif self.bf16 is None and not self.use_cpu and _lacks_bfloat16():
            self.bf16 = False
            self.fp16: bool = True
        require_metric(self.metric)
        if self.memory_limit is not None:
            as_size("memory_limit", self.memory_limit)
        chooses_checkpointing = self._leaves_checkpointing_open()
        super().__post_init__()
        if chooses_checkpointing:  # TRL has turned it on
            self.activation_checkpointing = self.gradient_checkpointing = None

        settings = Settings.from_args(self)
        if self.eval_packing and self.max_length is None:
            raise ValueError("eval_packing needs max_length, the size of a pack. Set it, or leave it unset.")
        if settings.strategy.shares and not (self.share_prefixes and self.per_document_attention):
            raise ValueError(
                "packing_strategy='shared_prefix' makes packs that only fit if prefixes are shared, so it needs "
                "share_prefixes and per_document_attention. Leave those on, or use packing_strategy='bfd'."
            )
        if settings.keeps_order and (self.train_sampling_strategy != "sequential" or not self.dataloader_in_order):
            raise ValueError(
                "packing_strategy='sequential' keeps the order of the rows, so train_sampling_strategy must be "
                f"'sequential' or unset (it is {self.train_sampling_strategy!r}), and dataloader_in_order must be True."
            )

    def _leaves_checkpointing_open(self) -> bool:
        """Whether the memory plan may choose the level of gradient checkpointing."""
        options = self.activation_checkpointing_kwargs or self.gradient_checkpointing_kwargs or {}
        names = set(json.loads(options) if isinstance(options, str) else options)
        is_unset = self.activation_checkpointing is None and self.gradient_checkpointing is None
        return is_unset and names <= {"use_reentrant"}
