"""Open what earlier releases stored. Each function takes the stored form, and returns what it means today."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Protocol

import torch

from trl_ext.core import AUTO, NOT_IN_RESULT, Identity, Row, Settings, stored_json

# What unset options meant in the releases that didn't store them: 0.1.0, and for the last three 0.2.0 too.
FIRST_DEFAULTS = {"max_length": 1024, "assistant_only_loss": False, "on_unrendered": "omit", "hold_out_by": "row"}
FIRST_DEFAULTS |= {"read_columns_by_name": True, "on_bad_answers": "keep", "legacy_hold_out": True}


def with_later_options(stored: Identity) -> Identity:
    """Give each option that `stored` predates the value that describes what was done without it.

    Rules 1 stored no `eval_fraction`, so it stays unknown. The digest of the training rows covers it.
    """
    if "tokenizer" not in stored:  # of data that we didn't prepare
        return stored
    unknown = (*NOT_IN_RESULT, "seed", "context", "eval_fraction")
    defaults = {name: value for name, value in asdict(Settings()).items() if name not in unknown}
    return defaults | FIRST_DEFAULTS | {"rules": 1} | stored


def with_eval_fraction(identity: Identity, recipe: Row) -> Identity:
    """0.1.0 stored `eval_fraction` only in the run's recipe."""
    if recipe and "tokenizer" in identity:
        return {"eval_fraction": recipe.get("eval_fraction")} | identity
    return identity


def defaults_of_recipe(recipe: Collection[str]) -> Row:
    """A run's recipe spells these options out, unless it is older than their defaults."""
    return {name: value for name, value in FIRST_DEFAULTS.items() if name not in recipe}


def with_learning_rate(recipe: Row) -> Row:
    """A run's recipe that has no learning rate is from before adapters had their own."""
    return {"learning_rate": 2e-5} | recipe


def choices_in(recipe: Row) -> Row:
    """Return what the two-argument form of 0.2.0 chose, where today's may choose otherwise."""
    unknown_then = {"replay_fraction": 0, "chat_template_kwargs": None, "router_aux_loss_coef": None}
    unknown_then |= {"join_batches": False}
    kept = (*unknown_then, "learning_rate", "load_in_4bit", "dtype", "lora_dropout")
    return unknown_then | {name: recipe[name] for name in kept if name in recipe}


def optimizer_options(checkpoint: Path) -> Row:
    """A checkpoint of 0.1.0 stores no options, and only its scheduler shows the learning rate."""
    if not (checkpoint / "scheduler.pt").exists():
        return {}
    rates = torch.load(checkpoint / "scheduler.pt", weights_only=True).get("base_lrs", [])
    return {"learning_rate": rates[0]} if len(set(rates)) == 1 else {}


def stop_tokens(reports: Iterable[Path]) -> list[str] | None:
    """The first checkpoints have their stop tokens only in `data_report.json`."""
    for report in filter(Path.exists, reports):
        with stored_json(report, 1) as document:
            return list(document["splits"]["train"]["stop_tokens"])
    return None


class ColumnDigests(Protocol):
    @property
    def columns(self) -> list[str]: ...

    def hexdigest(self, columns: Iterable[str] | None = None) -> str: ...


def under_todays_rules(
    stored: Identity,
    now: Identity,
    digests: Iterable[ColumnDigests],
    unprepared_identity: Callable[[], Identity] | None,
) -> tuple[Identity, bool, bool]:
    """Take out of a checkpoint's identity what differs only because a later release prepares the same data otherwise.

    Return the rest, whether the checkpoint's rules are older, and whether they gave other examples.

    Args:
        digests: Of the rows, and of those with the other splits' rows. Earlier rules read fewer columns and more rows.
        unprepared_identity: Set for rows with images, which 0.1.0 left to TRL.
    """
    if unprepared_identity and "tokenizer" not in stored:
        is_same_data = stored.get("data") == unprepared_identity().get("data")
        return _without(stored, ("data", "size") if is_same_data else ()), True, is_same_data
    if "rules" not in stored or stored["rules"] >= now.get("rules", 0):
        return stored, False, False
    if stored["data"] != now["data"] and not any(has_digest(each, stored["data"]) for each in digests):
        return stored, True, False
    changed = [key for key in ("data", "size") if stored.get(key) != now.get(key)]
    unread = "ignore_columns"  # what is ignored now wasn't read then
    return _without(stored, [*changed, unread, *_accepting_options(stored, now)]), True, bool(changed)


def _accepting_options(stored: Identity, now: Identity) -> list[str]:
    """Up to rules 2, a turn could stop before a call and a chat was cut to unroll, both without an option."""
    options = ["on_unrendered"] if now.get("on_unrendered") == "omit" else []
    was_cut_unasked = (stored.get("max_length"), stored.get("overlong_strategy")) == (AUTO, "truncate")
    if was_cut_unasked and now.get("overlong_strategy") == "split_turns":
        options.append("overlong_strategy")
    return options if stored["rules"] <= 2 else []


def has_digest(digests: ColumnDigests, stored: str) -> bool:
    """Whether some of the columns have this digest. Earlier rules read fewer of them."""
    names = digests.columns
    subsets = (subset for size in range(len(names), 0, -1) for subset in combinations(names, size))
    return any(digests.hexdigest(subset) == stored for subset in subsets)


def _without(identity: Identity, keys: Collection[str]) -> Identity:
    return {key: value for key, value in identity.items() if key not in keys}


# 0.2.0 marked unset options with subclasses of numbers, which its `training_args.bin` names in `trl_ext.config`.
PICKLED_CLASSES = {
    "UnsetLength": type("UnsetLength", (), {"__new__": lambda *_: AUTO}),
    "UnsetCheckpointing": type("UnsetCheckpointing", (), {"__new__": lambda *_: None}),
    "UnsetRate": type("UnsetRate", (float,), {"__module__": "trl_ext.config"}),  # `SFTConfig` makes it plain
}
torch.serialization.add_safe_globals([PICKLED_CLASSES["UnsetRate"]])  # TRL's own trainer put it in `optimizer.pt`
