"""The part of the trainer that prepares, collates, samples and loads the rows."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import trl
from accelerate.data_loader import DataLoaderShard
from datasets import Dataset
from torch.utils.data import DataLoader, Sampler

from trl_ext.core import (
    IMAGES,
    SOURCES,
    WEIGHTS,
    AnyDataset,
    ProcessingClass,
    Row,
)
from trl_ext.fold import is_prompt_tuned, other_loss
from trl_ext.runs import (
    data_seed,
)
from trl_ext.training import batches
from trl_ext.training.base import BaseTrainer
from trl_ext.training.collators import WithTokenColumns, collator_for
from trl_ext.training.data import (
    eval_splits,
    has_weights,
    stream_in,
)
from trl_ext.training.trl_seams import overridden


class FeedingTrainer(BaseTrainer):
    _batches_take_chats = False
    _rows_of_loaders: WeakKeyDictionary[DataLoader, AnyDataset]

    @property
    def _splits(self) -> dict[str, AnyDataset]:
        return {"train": self.train_dataset, **eval_splits(self.eval_dataset)}

    def _prepare_dataset(
        self,
        dataset: AnyDataset,
        processing_class: ProcessingClass,
        args: trl.SFTConfig,
        packing: bool,
        formatting_func: Callable[[Row], str] | None,
        dataset_name: str,
    ) -> AnyDataset:
        # A subclass with its own list of columns drops the others later.
        has_own_list = bool(self._overridden_methods("_set_signature_columns_if_needed"))
        keeps_columns = has_own_list or not args.remove_unused_columns
        return self._data.prepare(dataset, dataset_name, processing_class, formatting_func, keeps_columns=keeps_columns)

    def _adapt_collation(self, dataset: AnyDataset) -> None:
        """Let the columns that our collators read reach them. The user may have replaced the collator since."""
        self.data_collator = collator_for(dataset, self.data_collator, self._data.vision)
        if (further := getattr(self.data_collator, "further_columns", ())) or self._signature_columns:
            self._set_signature_columns_if_needed()
            columns = [name for name in self._signature_columns if name not in (WEIGHTS, SOURCES, IMAGES)]
            self._signature_columns = list(dict.fromkeys([*columns, *further]))
        if has_weights(dataset):
            self._require_weights_usable()

    def _require_weights_usable(self) -> None:
        obstacles = {
            "a custom collator": not isinstance(self.data_collator, WithTokenColumns),
            "compute_loss_func": self.compute_loss_func,
            "prompt tuning": is_prompt_tuned(self.model),
            "sequence parallelism": self._hardware.is_sequence_parallel,
        }
        if found := other_loss(self.args) or next((name for name, is_there in obstacles.items() if is_there), None):
            raise ValueError(f"The data has loss weights, which {found} would ignore. Remove one or the other.")

    def _check_collation(self, splits: dict[str, AnyDataset]) -> None:
        for name, dataset in splits.items():
            self._adapt_collation(dataset)
            if self._data.mode.labels_come_late and isinstance(dataset, Dataset):
                self._data.check_collated(name, self._remove_unused_columns(dataset), self.data_collator)
            elif self._data.mode.labels_come_late:
                self._data.check_collated(name, dataset, self._get_collator_with_removed_columns(self.data_collator))

    def _get_train_sampler(self, train_dataset: AnyDataset | None = None) -> Sampler | None:
        rows = self.train_dataset if train_dataset is None else train_dataset
        stock = super()._get_train_sampler(batches.by_token_counts(rows, self.args, self.processing_class))
        return batches.train_sampler(stock, rows, self._data.settings, data_seed(self.args), lambda: self.state.epoch)

    def _get_eval_sampler(self, eval_dataset: AnyDataset) -> Sampler | None:
        return super()._get_eval_sampler(batches.by_token_counts(eval_dataset, self.args, self.processing_class))

    def _get_dataloader(
        self,
        dataset: AnyDataset,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[AnyDataset], Sampler] | None = None,
        is_training: bool = False,
        **kwargs: Any,
    ) -> DataLoader:
        loader = self._loader_of(dataset, description, batch_size, sampler_fn, is_training, **kwargs)
        self._rows_of_loaders[loader] = dataset
        sees_batches = self._overridden_methods("training_step", "get_batch_samples", "_get_num_items_in_batch")
        if is_training and self.is_in_train and isinstance(loader, DataLoaderShard) and not sees_batches:
            loader.device = None  # our step lays the batches out on the host, and TRL's moves them itself
        return loader

    def _loader_of(
        self,
        dataset: AnyDataset,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[AnyDataset], Sampler] | None,
        is_training: bool,
        **kwargs: Any,
    ) -> DataLoader:
        self._adapt_collation(dataset)
        if stream := stream_in(dataset):
            collate = self._get_collator_with_removed_columns(self.data_collator)
            self.accelerator.dataloader_config.dispatch_batches = False
            by_chat = is_training and not self._data.mode.collator
            self._batches_take_chats |= by_chat
            return self.accelerator.prepare(
                batches.stream_loader(stream, collate, batch_size, self.args, is_training=is_training, by_chat=by_chat)
            )
        rows, sampler, prepared = dataset, None, self._data.prepared_as(dataset)
        if is_training and sampler_fn and prepared and prepared.chats is not None:
            chats = batches.Chats(self._remove_unused_columns(dataset, description), prepared.chats)
            if (sampler := chats.sampler(dataset, sampler_fn)) is not None:
                rows, self._batches_take_chats = chats, True
        if sampler is None and sampler_fn and not isinstance(dataset, torch.utils.data.IterableDataset):
            sampler = sampler_fn(dataset)
        # Every held-out row counts.
        with overridden(self.args, dataloader_drop_last=is_training and self.args.dataloader_drop_last):
            loader = super()._get_dataloader(rows, description, batch_size, lambda _: sampler, is_training, **kwargs)
            real_rows = batches.real_rows_in_last_batch(rows if sampler is None else sampler, batch_size, self.args)
        return batches.adapt_loader(loader, real_rows, has_chats=rows is not dataset)
