"""The words for a task's figures, and for what they show."""

from collections.abc import Iterator, Mapping

from trl_ext.core import Row

_LABELS = {
    "accuracy": "Accuracy",
    "generated_accuracy": "Accuracy of plain generation",
    "macro_f1": "Macro F1",
    "majority_share": "Share of the majority class",
    "recall": "Recall of",
    "json_equal": "JSON equal by value",
    "json_valid": "Valid JSON",
    "field_accuracy": "Accuracy of the field",
    "number_accuracy": "Right last numbers",
    "tool_arguments_right": "Calls with the right arguments",
    "tool_calls_right": "Calls of the right tool",
    "tool_calls_parsed": "Tool calls that parse",
    "tool_calls_withheld": "No call where none is due",
    "exact_match": "Exact matches",
    "chrf": "chrF",
    "stopped": "Answers that stop",
}
_NAMES_LISTED = 8


def label_of(name: str) -> str:
    kind, _, part = name.partition("/")
    return f"{_LABELS.get(kind, kind)} {part}".strip()


def shown(name: str, value: float, sign: str = "") -> str:
    """A name that we don't know is of the user's own function, whose scale may be any."""
    style = ".1f" if name == "chrf" else ".1%" if name.partition("/")[0] in _LABELS else ".3f"
    return format(value, sign + style)


def with_interval(name: str, value: float, interval: list[float], sign: str = "") -> str:
    return f"{shown(name, value, sign)} ({shown(name, interval[0], sign)} to {shown(name, interval[1], sign)})"


def leading_name(metrics: Mapping[str, float]) -> str:
    """A server generates, so its users get the lower figure."""
    first = next(iter(metrics))
    is_lower = first == "accuracy" and metrics.get("generated_accuracy", 1) < metrics["accuracy"]
    return "generated_accuracy" if is_lower else first


def class_alarms(result: Row) -> Iterator[str]:
    """Say if a class is never predicted, or if always naming the commonest would do as well."""
    if not (counts := result["confusion"]):
        return
    predicted = {name for row in counts.values() for name in row}
    if missed := {name: sum(row.values()) for name, row in counts.items() if name not in predicted}:
        yield never_predicted(missed, "evaluated")
    metrics = result["metrics"]
    if len(counts) > 1 and metrics["generated_accuracy"] <= metrics["majority_share"] >= metrics["accuracy"]:
        yield "The model does no better than always naming the majority class."


def never_predicted(rows: Mapping[str, int], which: str) -> str:
    """`rows` counts, for each such class, the rows of it that were asked."""
    names = [f"{name!r} ({count:,} {which} row{'s' * (count > 1)})" for name, count in rows.items()]
    more = f" and {len(names) - _NAMES_LISTED:,} more" if len(names) > _NAMES_LISTED else ""
    subject = "One class is" if len(names) == 1 else f"{len(names):,} classes are"
    return f"{subject} never predicted: {', '.join(names[:_NAMES_LISTED])}{more}. More rows of a class would help it."


def difference_lines(own: Row, other: Row) -> Iterator[str]:
    found = {name: each for name, each in other["differences"].items() if "/" not in name and name != "stopped"}
    for number, (name, each) in enumerate(found.items()):
        if not number:
            yield f"{own['model']} minus {other['model']}, on the same {each['answers']:,} prompts:"
        outcome = ("higher" if each["difference"] > 0 else "lower") if each["is_clear"] else "too few rows to tell"
        yield f"  {label_of(name)}: {with_interval(name, each['difference'], each['interval'], '+')}, {outcome}"
