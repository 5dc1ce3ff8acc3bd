"""What the trainer sends to the Hub: a copy of the run with nothing private in it, where stock sends the folder."""

import shutil
import tempfile
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import trl
from huggingface_hub import CommitInfo
from transformers.utils.hub import PushInProgress, hf_api

from trl_ext.errors import ModelError, warn
from trl_ext.exporting import STAYING, copy_checkpoint, copy_model
from trl_ext.model import PUSHING_FIX, name_the_models_in_card
from trl_ext.runs import Run, is_model_card

_COPY = "_outgoing-"


class PushingTrainer(trl.SFTTrainer):
    push_in_progress: PushInProgress | None = None

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        card = Path(self.args.output_dir, "README.md")
        if card.exists() and not is_model_card(card):  # the user's own
            return
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            name_the_models_in_card(card, self.model.config.name_or_path, card.parent.name)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Save the model and upload it. `kwargs` are for `create_model_card`."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        run = Run(self.args.output_dir)
        if run.record and run.record.own_base:
            raise ModelError(f"Nothing was pushed, as the adapter needs the base that {run} holds. {PUSHING_FIX}")
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, private=private)
        tags = kwargs.get("tags") or []
        tags = [*([tags] if isinstance(tags, str) else tags), *(getattr(self.model, "model_tags", None) or ())]
        name = kwargs.get("model_name") or self.hub_model_id.rpartition("/")[2]
        self.create_model_card(**kwargs | {"model_name": name, "tags": tags})
        self._finish_current_push()
        copy = self._outgoing_copy(run)
        others = [file.name for file in sorted(run.folder.glob("[!_.]*")) if Run(file).step is None]
        if others := [name for name in others if name not in STAYING and not (copy / name).exists()]:
            warn(f"Not pushed, as the model doesn't need them: {', '.join(others)}. `hf upload` sends a file.")
        upload = self._upload(copy, commit_message, token, revision)
        return upload.result() if blocking else upload

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        is_busy = self.push_in_progress and not self.push_in_progress.is_done() and not self.args.hub_always_push
        if is_busy or self.args.hub_strategy == "end" or not self.is_world_process_zero():
            return
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        checkpoint = Run(checkpoint_folder)
        copy = self._outgoing_copy(checkpoint)
        (copy / "trainer_state.json").unlink(missing_ok=True)  # beside the model, it marks a run as finished
        if self.args.hub_strategy != "every_save":
            name = "last-checkpoint" if self.args.hub_strategy == "checkpoint" else checkpoint.folder.name
            copy_checkpoint(checkpoint, copy / name)
        self._upload(copy, f"Training in progress, step {self.state.global_step}", None, None)

    def _outgoing_copy(self, run: Run) -> Path:
        if self.push_in_progress is None:  # any copy is then left from a run that was killed
            for earlier in run.home.folder.glob(f"{_COPY}*"):
                shutil.rmtree(earlier, ignore_errors=True)
        copy = Path(tempfile.mkdtemp(prefix=_COPY, dir=run.home.folder))
        self.processing_class.save_pretrained(copy)  # only it knows its files
        copy_model(run, copy, getattr(self.model, "peft_config", ()))
        return copy

    def _upload(self, copy: Path, message: str | None, token: str | None, revision: str | None) -> Future[CommitInfo]:
        """Upload the copy in the background, after those before it, and then delete it."""
        where = {"repo_id": self.hub_model_id, "revision": revision or self.args.hub_revision}
        secret = self.args.hub_token if token is None else token

        def upload() -> CommitInfo:
            try:
                return hf_api().upload_folder(folder_path=copy, commit_message=message, token=secret, **where)
            finally:
                shutil.rmtree(copy, ignore_errors=True)

        job = hf_api().run_as_future(upload)
        self.push_in_progress = PushInProgress([job])
        return job
