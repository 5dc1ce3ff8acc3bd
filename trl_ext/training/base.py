"""What the parts of `SFTTrainer` share. Its constructor sets these attributes."""

import trl
from torch import nn

from trl_ext.core import (
    AnyDataset,
    Hardware,
)
from trl_ext.report import Report
from trl_ext.training.collators import Collate
from trl_ext.training.data import (
    EvalDatasets,
    Reports,
    TrainingData,
)
from trl_ext.training.replaying import Replayer


class BaseTrainer(trl.SFTTrainer):
    data_collator: Collate
    train_dataset: AnyDataset
    eval_dataset: EvalDatasets
    _signature_columns: list[str]
    model_accepts_loss_kwargs: bool
    model_wrapped: nn.Module
    data_reports: dict[str, Report]
    _data: TrainingData
    _reports: Reports
    _hardware: Hardware
    _replayer: Replayer | None = None  # from the start of a run that has samples

    def _overridden_methods(self, *names: str) -> list[str]:
        """Return those of the methods that a subclass or the instance has replaced."""
        kinds = (kind for kind in type(self).__mro__ if kind not in trl.SFTTrainer.__mro__)
        others = [vars(kind) for kind in kinds if not kind.__module__.startswith("trl_ext.")]
        return [name for name in names if any(name in own for own in [vars(self), *others])]

    @property
    def _bare_model(self) -> nn.Module:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    @property
    def _wrapper(self) -> nn.Module | None:
        """Return what must be called in place of a sharded model."""
        return self.model_wrapped if self._hardware.is_sharded else None

    @property
    def _can_run_bare(self) -> bool:
        """A sharded model only runs once it is wrapped, and one for `bf16_full_eval` is moved later."""
        return not self._hardware.is_sharded and self.model.device.type == self.args.device.type
