"""Decide from a report whether a run may go on, and word its errors and warnings."""

import re
from collections.abc import Iterator
from dataclasses import replace

from trl_ext.core import Settings
from trl_ext.errors import DataError, MaskedDataError, warn
from trl_ext.report.content import listed_unused
from trl_ext.report.counts import CAUSES, EVENTS, FURTHER_UNUSED, MASKED_CAUSES
from trl_ext.report.report import Report

# Asked for or lossless, so they are counted without a warning.
_QUIET_EVENTS: tuple[str, ...] = ("split", "split_between_turns", "unrolled", "duplicate", "other_answer")
_QUIET_EVENTS += ("chosen_trained", "reasoning_redacted")
# Most data has further columns, and the report names them. A loss flag, or text inside a message, gets a warning too.
_QUIET_UNUSED = re.compile(f"{FURTHER_UNUSED}|the column (?!.*(loss|mask|'train(able|ing)?'))", re.IGNORECASE)
MAX_PASSES = 4
_EVENT_ADVICE = {
    "answer_cut_from_prompt": "For chats, overlong_strategy='split_turns' cuts between exchanges.",
    "quotes_control_token": "In a prompt it is the token, as at inference. sanitize_control_tokens=True makes it text.",
    "also_in_train": "The evaluation loss flatters the model. Remove these rows from one of the two.",
    "calls_in_own_turns": "The model is taught to stop before each call. Use a template that writes them together.",
    "no_stop_token": "The model is not taught to stop there.",
    "reasoning_not_rendered": "It takes a template that writes it, with assistant_only_loss and unroll_reasoning on.",
    "cut_to_unroll": "Each part starts without the earlier exchanges. max_length=None keeps them, at quadratic cost.",
    "prompt_differs": "With unroll_reasoning on, each such answer gets an example of its own.",
}
_MANY_BAD_ROWS = 0.1


def _many_bad_rows(report: Report) -> str | None:
    """Return a warning if so many rows are dropped as bad that they probably have one cause."""
    if (bad := report.dropped.get("bad_row")) is None or bad.count <= max(1, _MANY_BAD_ROWS * report.rows_in):
        return None
    fix = "Set chat_template_path to a template that renders them." if bad.template_fix else "Look at the first."
    share = f"{bad.count:,} of {report.rows_in:,} {report.split} rows ({_percent(bad.count, report.rows_in)})"
    return f"{share} are DROPPED as bad, which points to a common cause. {fix}"


def refusal(report: Report, message: str, kind: type[DataError] = MaskedDataError) -> DataError:
    """Return an error that carries the report.

    `message` is saved with the report, so it must contain no example text.
    """
    return kind(message, replace(report, failure=message))


def enforce(report: Report, settings: Settings, *, more_to_come: bool = False) -> None:
    """Raise if the run shouldn't go on. A stream with `more_to_come` may yet bring a row to train."""
    masked, total, split = report.rows_masked, report.rows_in, report.split
    overlong = report.dropped.get("overlong") if settings.overlong == "error" else None
    if overlong and settings.is_auto:
        message = (
            f"{overlong.count:,} of {total:,} {split} rows don't fit the model's context of {settings.context:,} "
            f"tokens, even cut between turns: {overlong.where()}. The "
            f"longest has {report.length_keeping(100):,}. Shorten them, set overlong_strategy='drop' to leave them "
            "out, or set max_length to truncate them."
        )
        raise refusal(report, message, DataError)
    if overlong:
        message = (
            f"{overlong.count:,} of {total:,} {split} examples are longer than max_length={settings.max_length}, and "
            f"overlong_strategy is 'error': {overlong.where()}. max_length={report.length_keeping(100)} keeps all of "
            "them whole; or choose overlong_strategy 'truncate', 'drop', 'split' or 'split_turns'."
        )
        raise refusal(report, message, DataError)
    if masked and masked / total > settings.max_masked_fraction:
        seen = {"stream": " read so far", "sample": " sampled"}.get(report.scope, "")
        headline = (
            f"{masked:,} of {total:,} {split} examples{seen} ({_percent(masked, total)}) have no token to train on; "
            f"max_masked_fraction is {settings.max_masked_fraction}."
        )
    elif worst := _masked_source(report, settings, more_to_come):
        source = report.sources[worst]
        headline = (
            f"{source.rows_masked:,} of the {source.rows_in:,} {split} examples of the source {worst!r} have no token "
            f"to train on; max_masked_fraction is {settings.max_masked_fraction}. In all sources:"
        )
    elif report.rows_kept or more_to_come:
        return
    elif not total:
        raise refusal(report, f"The {split} dataset is empty, so there is nothing to train on.")
    else:
        headline = f"None of the {total:,} {split} examples is left to train on."
    lines = [headline, *_dropped_lines(report, settings)]
    if rows := [tally.rows[0] for cause, tally in report.dropped.items() if cause in MASKED_CAUSES and tally.rows]:
        lines.append(f"To see the tokens: trl-ext check <your options> --rows {min(rows)}")
    error, bad = refusal(report, "\n".join(lines)), report.dropped.get("bad_row")
    raise error.blaming_the_template(bad.rows) if bad and bad.template_fix else error


def _masked_source(report: Report, settings: Settings, more_to_come: bool) -> str | None:
    """Return the first source with too many masked rows, if any.

    A source may be two rows over the limit, unless all of its rows are masked. In a stream, its first few rows say too
    little.
    """
    for name, source in report.sources.items():
        excess = source.rows_masked - settings.max_masked_fraction * source.rows_in
        if excess > (0 if source.rows_masked == source.rows_in else 2) and (source.rows_in >= 50 or not more_to_come):
            return name
    return None


def alarms(report: Report) -> Iterator[str]:
    """Yield the warnings that don't stop the run, but should be shown first."""
    yield from filter(None, [_many_bad_rows(report)])
    for name, source in report.sources.items():
        if source.passes > MAX_PASSES:
            yield f"The source {name!r} makes {source.passes:.1f} passes, and may be memorized. Lower its share."


def warn_of_losses(report: Report, settings: Settings) -> None:
    """Warn once about everything that a split lost."""
    lines = list(alarms(report))
    if report.rows_dropped:
        lines += [f"Dropped {report.rows_dropped:,} of {report.rows_in:,} {report.split} rows:"]
        lines += _dropped_lines(report, settings)
    if events := {event: tally for event, tally in report.events.items() if event not in _QUIET_EVENTS}:
        lines += [f"Of {report.rows_in:,} {report.split} rows:"]
    for event, tally in events.items():
        lines.append(f"  {tally.count:,}  {EVENTS[event]}   {tally.where()}")
        if event == "truncated":
            lines.append(
                f"       That costs {report.trained_tokens_lost:,} trained tokens, {report.stop_tokens_lost:,} of them "
                f"stop tokens. max_length={report.length_keeping(100)} keeps all examples whole."
            )
        elif event in _EVENT_ADVICE:
            lines.append(f"       {_EVENT_ADVICE[event]}")
    if unused := {name: count for name, count in report.unused.items() if not _QUIET_UNUSED.match(name)}:
        lines += [
            f"The {report.split} rows have keys that neither we nor the chat template use: {listed_unused(unused)}.",
            "       Text belongs in 'content' or 'reasoning_content', calls in 'tool_calls', and 'weight': 0 on a "
            "message leaves it untrained.",
        ]
    if lines:
        warn("\n".join(lines))


def _dropped_lines(report: Report, settings: Settings) -> list[str]:
    lines = []
    for cause, tally in sorted(report.dropped.items(), key=lambda item: -item[1].count):
        suffix = f"={settings.limit}" if CAUSES[cause].endswith("max_length") else ""
        lines += [
            f"  {tally.count:,}  {CAUSES[cause]}{suffix}   {tally.where()}",
            f"       {_fix(cause, report, settings)}",
        ]
    return lines


def _fix(cause: str, report: Report, settings: Settings) -> str:
    markers = f"response_template={settings.response_template!r}"
    if settings.instruction_template:
        markers += f" or instruction_template={settings.instruction_template!r}"
    return {
        "answer_beyond_max_length": (
            f"{_length_for_most(report)}max_length={report.length_to_reach_answers} keeps a part of every answer; "
            f"{report.length_to_keep_answers} keeps all of them whole."
        ),
        "marker_not_found": (
            f"{markers} is not in the text. Copy it from a rendered example, or for chats use "
            "no marker: assistant_only_loss finds their turns."
        ),
        "no_assistant_turn": "Give each conversation an answer with the role 'assistant', or remove it.",
        "zero_weights": "Give it a weight above 0, or remove the row. If that is meant, raise max_masked_fraction.",
        "labels_masked": "Every label after position 0 is -100. Check the code that made the labels or masks.",
        "empty": "Blank lines of a corpus do no harm. If these rows should have text, check what made them.",
        "masked_in_batch": "Check how the collator makes its labels, and that max_length leaves room for the answer.",
        "bad_row": f"The first: {report.dropped[cause].detail}. {report.dropped[cause].template_fix}".rstrip(),
        "undesirable": "If that column means something else, name it in ignore_columns.",
        "switched_off": "If its weight or loss flag means something else, name that column in ignore_columns.",
        "below_min_tokens": f"min_tokens is {settings.min_tokens}.",
        "above_max_tokens": f"max_tokens is {settings.max_tokens}.",
        "duplicate": "on_duplicates is 'drop'.",
        "over_share": f"on_source_end is {settings.on_source_end!r}, and source_shares {settings.source_shares}.",
        "overlong": f"max_length={report.length_keeping(100)} keeps all of them.",
    }[cause]


def _length_for_most(report: Report) -> str:
    """Suggest the `max_length` that suits most rows, if a few outliers need a far greater one."""
    lost = sum(report.lengths_to_reach.values())
    for length, count in sorted(report.lengths_to_reach.items()):
        if (lost := lost - count) <= report.rows_in // 100:
            enough = -(-length // 64) * 64
            kept = report.rows_kept + sum(n for needed, n in report.lengths_to_reach.items() if needed <= enough)
            is_far_less = 2 * enough <= report.length_to_reach_answers
            return f"max_length={enough} keeps {kept:,} of {report.rows_in:,} rows. " if is_far_less else ""
    return ""


def _percent(part: int, whole: int) -> str:
    return f"{100 * part / whole:.1f}".removesuffix(".0") + "%"
