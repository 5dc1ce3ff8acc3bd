"""The validated options that decide the content of a prepared dataset, independent of TRL."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Final, Literal, NamedTuple, Self

from trl_ext.errors import require_choice, require_positive

Identity = dict[str, Any]  # what a checkpoint or a prepared folder stores of its data and options

AUTO: Final = "auto"  # `max_length` left unset. None already means that nothing is ever cut.
AUTO_PACK_LENGTH = 2048


class PackingStrategy(NamedTuple):
    isolates: bool = True  # a pack's sequences can't see each other, and `seq_lengths` tells them apart
    fills_in_order: bool = False
    splits: bool = False  # an overlong row is spread over several packs
    shares: bool = False  # a prefix that a pack's rows share counts once towards its size


PACKING_STRATEGIES = {
    "bfd": PackingStrategy(),
    "binpack": PackingStrategy(),
    "bfd_split": PackingStrategy(splits=True),
    "sequential": PackingStrategy(fills_in_order=True),
    "wrapped": PackingStrategy(isolates=False, fills_in_order=True, splits=True),
    "shared_prefix": PackingStrategy(shares=True),
}
CHOICES = {
    "packing_strategy": tuple(PACKING_STRATEGIES),
    "overlong_strategy": ("truncate", "drop", "error", "split", "split_turns"),
    "truncation_mode": ("keep_start", "keep_end"),
    "train_on_turns": ("all", "last"),
    "on_bad_rows": ("error", "drop"),
    "loss_reduction": ("token", "example"),
    "on_source_end": ("repeat", "stop"),
    "on_duplicates": ("count", "drop"),
    "tokenizer_engine": ("auto", "tokenizers"),
    "on_unrendered": ("error", "omit"),
    "on_bad_answers": ("error", "keep"),
    "hold_out_by": ("prompt", "row", "shared_answer"),
}
# These change how the work is done or checked, never its result.
NOT_IN_RESULT = ("max_masked_fraction", "tokenizer_engine", "dataset_num_proc")
_TEXT_OPTIONS = {
    **dict.fromkeys(("response_template", "instruction_template"), "the marker's text"),
    **dict.fromkeys(("weight_column", "source_column"), "a column's name"),
    "system_prompt": "the prompt's text",
}


def is_weight(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1e30  # it is stored in 32 bits


def as_names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


@dataclass(frozen=True)
class Settings:
    """The options for preparing data; each field but `context` mirrors the `SFTConfig` field of its name.

    Checkpoints and prepared folders store these names. Where a new field's default doesn't do what was done without it,
    it must be None, and the old behaviour must be listed in `trl_ext.legacy`.
    """

    max_length: int | Literal["auto"] | None = AUTO
    packing: bool = False
    packing_strategy: str = "bfd"
    overlong_strategy: str = "truncate"
    truncation_mode: str = "keep_start"
    assistant_only_loss: bool | None = None
    completion_only_loss: bool | None = None
    response_template: str | None = None
    instruction_template: str | None = None
    train_on_turns: str = "all"
    unroll_reasoning: bool = True
    sanitize_control_tokens: bool | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    on_bad_rows: str = "error"
    dataset_text_field: str = "text"
    shuffle_dataset: bool = False
    seed: int = 42
    max_masked_fraction: float = 0.1
    tokenizer_engine: str = "auto"
    dataset_num_proc: int | None = None
    weight_column: str | None = None
    prompt_loss_weight: float = 0.0
    loss_reduction: str = "token"
    source_column: str | None = None
    source_shares: dict[str, float] | None = None
    on_source_end: str = "repeat"
    on_duplicates: str = "count"
    system_prompt: str | None = None
    ignore_columns: list[str] | None = None
    on_unrendered: str | None = None
    on_bad_answers: str | None = None
    eval_fraction: float | None = None
    hold_out_by: str | None = None
    prompt_as_chat: bool | None = None
    read_columns_by_name: bool | None = None
    legacy_hold_out: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    context: int | None = None  # the most tokens that the model takes, if that is known

    @classmethod
    def from_args(cls, args: object) -> Self:
        """Read our config or TRL's, where our fields take their defaults."""
        values: dict[str, Any] = {spec.name: getattr(args, spec.name, spec.default) for spec in fields(cls)}
        if values["packing_strategy"] == "binpack":
            values["packing_strategy"] = "bfd"
        return cls(**values)

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) is not None or getattr(Settings, name) is not None:
                require_choice(name, getattr(self, name), choices)
        for name in ("max_length", "max_tokens"):
            if getattr(self, name) not in (None, getattr(Settings, name)):
                require_positive(name, getattr(self, name))
        if not (self.eval_fraction is None or (isinstance(self.eval_fraction, float) and 0 < self.eval_fraction < 1)):
            raise ValueError(f"eval_fraction={self.eval_fraction!r} is not valid. It must lie between 0 and 1.")
        if self.min_tokens:
            require_positive("min_tokens", self.min_tokens)
        for name, meaning in _TEXT_OPTIONS.items():
            if (text := getattr(self, name)) is not None and not (isinstance(text, str) and text):
                raise ValueError(f"{name}={text!r} is not valid. It must be None or {meaning}.")
        ignored = self.ignore_columns
        if ignored is not None and not (isinstance(ignored, list) and all(isinstance(name, str) for name in ignored)):
            raise ValueError(f"ignore_columns={ignored!r} is not valid. It must be a list of the columns' names.")
        if not isinstance(self.chat_template_kwargs, dict | None):
            raise ValueError(
                f"chat_template_kwargs={self.chat_template_kwargs!r} is not valid. Give a mapping, as in "
                '{"enable_thinking": false}.'
            )
        if not is_weight(self.prompt_loss_weight):
            raise ValueError(
                f"prompt_loss_weight={self.prompt_loss_weight!r} is not valid. It must be a number from 0 up."
            )
        shares = self.source_shares
        if shares is not None and not (
            isinstance(shares, dict) and all(map(is_weight, shares.values())) and any(shares.values())
        ):
            raise ValueError(
                f'source_shares={shares!r} is not valid. Give each source a number from 0 up, as in {{"a": 0.8}}.'
            )
        fraction = self.max_masked_fraction
        if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
            raise ValueError(f"max_masked_fraction={fraction!r} is not valid. It must be a number from 0 to 1.")
        self._refuse_contradictions()

    def _refuse_contradictions(self) -> None:
        if self.max_length is None and self.packing:
            raise ValueError("Packing needs max_length, the size of a pack. Set it to a number, or leave it unset.")
        if self.max_length is None and self.overlong_strategy != "truncate":
            raise ValueError(f"overlong_strategy={self.overlong_strategy!r} needs max_length. Set it to a number.")
        if self.packing_strategy == "bfd_split" and self.overlong_strategy not in ("truncate", "split"):
            raise ValueError(
                f"packing_strategy='bfd_split' is 'bfd' with overlong_strategy='split', which contradicts "
                f"overlong_strategy={self.overlong_strategy!r}. Use packing_strategy='bfd'."
            )
        if self.instruction_template and not self.response_template:
            raise ValueError("instruction_template needs response_template. Set both, or neither.")
        if self.instruction_template and self.instruction_template == self.response_template:
            raise ValueError("instruction_template and response_template are the same text. They must differ.")
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}. Lower it.")
        if self.loss_reduction == "example" and self.joins_examples:
            raise ValueError("loss_reduction='example' needs whole examples, and 'wrapped' cuts them. Use 'bfd_split'.")
        if self.keeps_order and self.shuffle_dataset:
            raise ValueError(
                "packing_strategy='sequential' keeps the order of the rows, and shuffle_dataset=True would lose it. "
                "Set shuffle_dataset=False, or use packing_strategy='bfd'."
            )

    def for_evaluation(self, eval_packing: bool | None) -> Self:
        return replace(self, packing=self.packing if eval_packing is None else eval_packing, source_shares=None)

    def inherited(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return a checkpoint's or a prepared folder's values for the options that are unset here."""
        unset = [spec for spec in fields(self) if spec.default in (None, AUTO) and spec.name != "context"]
        return {
            spec.name: stored[spec.name]
            for spec in unset
            if getattr(self, spec.name) == spec.default != stored.get(spec.name, spec.default)
        }

    @property
    def is_auto(self) -> bool:
        return self.max_length == AUTO

    @property
    def limit(self) -> int | None:
        """The most tokens in an example."""
        return self.context if self.max_length == AUTO else self.max_length

    @property
    def pack_length(self) -> int:
        """The size of a pack. With max_length unset, also that of a plain document's fragments."""
        if self.max_length == AUTO:
            return min(AUTO_PACK_LENGTH, self.context or AUTO_PACK_LENGTH)
        return self.max_length or 0

    @property
    def strategy(self) -> PackingStrategy:
        return PACKING_STRATEGIES[self.packing_strategy]

    @property
    def keeps_order(self) -> bool:
        return self.strategy.fills_in_order and self.strategy.isolates

    @property
    def joins_examples(self) -> bool:
        return self.packing and not self.strategy.isolates

    @property
    def overlong(self) -> str:
        """What happens to an overlong example. "keep" leaves it for the pack plan to cut."""
        splits = self.packing and self.strategy.splits and (self.joins_examples or not self.is_auto)
        if splits and self.overlong_strategy in ("truncate", "split"):
            return "keep" if self.joins_examples else "split"
        would_truncate = self.overlong_strategy in ("truncate", "split_turns")
        return "error" if self.is_auto and would_truncate else self.overlong_strategy

    @property
    def cuts_between_turns(self) -> bool:
        """Whether a chat that is too long is first cut between turns."""
        return self.is_auto or self.overlong_strategy == "split_turns"

    @property
    def wants_answers_only(self) -> bool:
        """Whether the user asked for the loss on answers only. By default, that applies only to chats."""
        return (
            bool(self.assistant_only_loss or self.completion_only_loss or self.prompt_loss_weight)
            or self.train_on_turns == "last"
        )

    @property
    def prefers_text(self) -> bool:
        """Whether a text column goes before the formats that TRL doesn't read."""
        return bool(self.response_template) or not self.wants_answers_only

    @property
    def asks_for_weights(self) -> bool:
        return bool(self.weight_column or self.prompt_loss_weight) or self.loss_reduction == "example"

    @property
    def asks_for_sources(self) -> bool:
        return bool(self.source_column or self.source_shares)
