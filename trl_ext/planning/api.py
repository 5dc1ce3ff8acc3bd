"""`trl_ext.plan` and `trl_ext.train`: the two-argument command, in Python."""

import os
from collections.abc import Iterator
from typing import Any

from trl_ext.core import Row
from trl_ext.option_names import refuse_unknown
from trl_ext.planning.options import DEFAULTS, Request, as_typed, option_parser
from trl_ext.planning.planner import Purpose, make_plan
from trl_ext.planning.plans import Plan
from trl_ext.planning.running import train_request
from trl_ext.runs import Run


def plan(model: str | os.PathLike[str], data: object = None, **options: Any) -> Plan:
    """Read and prepare the data, and choose each option that isn't set. It needs no weights and no GPU.

    Raises `DataError` where training would.

    Args:
        model: A Hub name, a folder or a run.
        data: A file, folder, glob or Hub name, a dataset, or anything else that `load_data` takes.
        options: Any option of `trl-ext train`, such as `learning_rate`, `lora_r` or `dataset_columns`.
    """
    return make_plan(_request(model, data, options), Purpose.KEEP)


def train(model: str | os.PathLike[str] | Plan, data: object = None, **options: Any) -> Run:
    """Plan, train on all visible GPUs, save, and print whether it worked. It takes the arguments of `plan`, or a plan.

    With `options` beside it, a plan is made again, as if they had been given to `plan` too.
    """
    if not isinstance(model, Plan):
        return train_request(_request(model, data, options))
    if data is not None:
        raise TypeError("A plan has its data already. For other data, make another plan.")
    model.require_unedited()
    request = model.options.request
    if not options:
        return train_request(request, model)
    rows = None if options.keys() & {"dataset_name", "datasets"} else request.rows
    return train_request(Request(request.given | _checked(options), rows, chooses=True))


def _request(model: object, data: object, options: Row) -> Request:
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"The model comes first, as a name or a folder, not a {type(model).__name__}. For a loaded one, use "
            "SFTTrainer."
        )
    if data is None and not options.keys() & {"dataset_name", "datasets"}:
        raise TypeError("Give the data after the model: a file, a folder, a Hub name or a dataset.")
    given = _checked(options) | {"model_name_or_path": os.fspath(model)}
    if isinstance(data, str | os.PathLike):
        return Request(given | {"dataset_name": os.fspath(data)}, chooses=True)
    return Request(given, rows=list(data) if isinstance(data, Iterator) else data, chooses=True)


def _checked(options: Row) -> Row:
    refuse_unknown([name for name in options if name not in DEFAULTS], DEFAULTS, "option")
    plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in options.items()}
    if not isinstance(plain.get("eval_dataset_name"), str | None):
        raise TypeError("eval_dataset_name is a path or a name. For rows in memory, give the data as a DatasetDict.")
    return as_typed(plain, option_parser()[1])
