"""The options that decide what a prepared dataset holds, checked and free of TRL."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

from trl_ext.errors import require_choice, require_positive


class PackingStrategy(NamedTuple):
    isolates: bool = True  # a pack's documents can't see each other, and `seq_lengths` tells them apart
    fills_in_order: bool = False
    splits: bool = False  # an overlong row is spread over several packs
    shares: bool = False  # an opening that a pack's rows share counts once towards its size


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
    "tokenizer_engine": ("auto", "tokenizers"),
}
# These change how the work is done or judged, never its result.
NOT_IN_RESULT = ("max_masked_fraction", "tokenizer_engine", "dataset_num_proc")


@dataclass(frozen=True)
class Settings:
    """Each field mirrors the `SFTConfig` field of its name.

    Checkpoints and prepared folders store these names. A new field's default must do what was done without it.
    """

    max_length: int | None = 1024
    packing: bool = False
    packing_strategy: str = "bfd"
    overlong_strategy: str = "truncate"
    truncation_mode: str = "keep_start"
    assistant_only_loss: bool = False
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

    @classmethod
    def from_args(cls, args: object) -> Self:
        """Read our config or TRL's, where our fields take their defaults."""
        values: dict[str, Any] = {spec.name: getattr(args, spec.name, spec.default) for spec in fields(cls)}
        if values["packing_strategy"] == "binpack":
            values["packing_strategy"] = "bfd"
        return cls(**values)

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            require_choice(name, getattr(self, name), choices)
        for name in ("max_length", "max_tokens"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        if self.min_tokens:
            require_positive("min_tokens", self.min_tokens)
        for name in ("response_template", "instruction_template"):
            marker = getattr(self, name)
            if marker is not None and not (isinstance(marker, str) and marker):
                raise ValueError(f"{name}={marker!r} is not valid. It must be None or the marker's text.")
        fraction = self.max_masked_fraction
        if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
            raise ValueError(f"max_masked_fraction={fraction!r} is not valid. It must be a number from 0 to 1.")
        self._refuse_contradictions()

    def _refuse_contradictions(self) -> None:
        if self.max_length is None and self.packing:
            raise ValueError("Packing needs max_length, the size of a pack. Set it to a number, or turn packing off.")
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
        if self.keeps_order and self.shuffle_dataset:
            raise ValueError(
                "packing_strategy='sequential' keeps the order of the rows, and shuffle_dataset=True would lose it. "
                "Set shuffle_dataset=False, or use packing_strategy='bfd'."
            )

    def for_evaluation(self, eval_packing: bool | None) -> Self:
        return self if eval_packing is None else replace(self, packing=eval_packing)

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
        if self.packing and self.strategy.splits and self.overlong_strategy in ("truncate", "split"):
            return "keep" if self.joins_examples else "split"
        return self.overlong_strategy

    @property
    def wants_answers_only(self) -> bool:
        return self.assistant_only_loss or bool(self.completion_only_loss) or self.train_on_turns == "last"
