"""An engine's tokenizer, chat template and stop tokens, and what a reload makes of them."""

from dataclasses import dataclass, replace
from typing import Self

from nibbleflow.checkpoint.any_model import AnyCheckpoint
from nibbleflow.checkpoint.chat import ChatConfig, read_chat, read_sampling_defaults
from nibbleflow.checkpoint.contents import VOCABULARIES, list_folder, matching
from nibbleflow.checkpoint.description import CONFIG
from nibbleflow.checkpoint.doubts import checkpoint_warnings, weight_warnings
from nibbleflow.checkpoint.tokenizer import (
    Files,
    read_tokenizer,
    stop_token_ids,
    tokenizer_files,
    vocabulary_faults,
)
from nibbleflow.checkpoint.tokenizer_identity import show_difference
from nibbleflow.checkpoint.tokenizer_record import ModelTokenizer
from nibbleflow.errors import CheckpointError, RestartNeededError

KEEP_REMEDY = "If the weights were trained with the engine's tokenizer, reload with keep_tokenizer."


@dataclass(frozen=True)
class TextSettings:
    """How an engine turns text into tokens, and where it ends a reply."""

    files: Files  # from which the tokenizer was read
    tokenizer: ModelTokenizer
    chat: ChatConfig
    stop_token_ids: tuple[int, ...]
    warnings: tuple[str, ...]  # about the checkpoint that was loaded last
    kept_chat_template: bool = False  # that checkpoint had no sound one, so an earlier one serves

    @classmethod
    def of(cls, checkpoint: AnyCheckpoint) -> Self:
        """Read the settings of a whole checkpoint."""
        folder = checkpoint.folder
        tokenizer = read_tokenizer(folder)
        return cls(
            files=tokenizer_files(folder),
            tokenizer=tokenizer,
            chat=read_chat(folder),
            stop_token_ids=stop_token_ids(checkpoint.summary, tokenizer),
            warnings=tuple(checkpoint_warnings(checkpoint)),
        )

    def after_reload(self, checkpoint: AnyCheckpoint, keep_tokenizer: bool) -> Self:
        """Return the settings for a whole checkpoint. Another tokenizer raises RestartNeededError."""
        folder = checkpoint.folder
        if keep_tokenizer:
            new = replace(
                self,
                chat=replace(self.chat, sampling=read_sampling_defaults(folder)),
                stop_token_ids=stop_token_ids(checkpoint.summary, self.tokenizer),
                warnings=tuple(weight_warnings(folder)),
                kept_chat_template=False,
            )
        else:
            if faults := vocabulary_faults(list_folder(folder)):
                raise CheckpointError(folder, faults, KEEP_REMEDY)
            self._require_same_tokenizer(checkpoint)
            new = self._with_sound_template(checkpoint)
        if lost := sorted(set(self.stop_token_ids).difference(new.stop_token_ids)):
            warning = f"Replies no longer end at the tokens {lost}, which this checkpoint does not name."
            return replace(new, warnings=(*new.warnings, warning))
        return new

    def after_partial_update(self, update: AnyCheckpoint, keep_tokenizer: bool) -> Self:
        """Return the settings for an update of some tensors, which can change only the stop tokens."""
        if not keep_tokenizer and matching(list_folder(update.folder), VOCABULARIES):
            # Some of the engine's own files, read without the others, could make another tokenizer.
            files = {file for file in tokenizer_files(update.folder) if file[0] != CONFIG}
            if not files.issubset(self.files):
                self._require_same_tokenizer(update)
        new = replace(self, warnings=(), kept_chat_template=False)
        if update.summary.stop_token_ids:
            return replace(new, stop_token_ids=stop_token_ids(update.summary, self.tokenizer))
        return new

    def _require_same_tokenizer(self, checkpoint: AnyCheckpoint) -> None:
        tokenizer = read_tokenizer(checkpoint.folder)
        if tokenizer.identity != self.tokenizer.identity:
            difference = show_difference(self.tokenizer.backend, tokenizer.backend)
            raise RestartNeededError(
                f"{checkpoint.folder} does not fit the running engine, restart needed: "
                f"its tokenizer differs: {difference}.\n{KEEP_REMEDY}"
            )

    def _with_sound_template(self, checkpoint: AnyCheckpoint) -> Self:
        """Read a checkpoint's settings, but keep the chat template if its own is missing, cut or fails."""
        new = self.of(checkpoint)
        old_template = (self.chat.template or "").strip()
        new_template = (new.chat.template or "").strip()
        flaw = new.tokenizer.template_flaw
        is_cut = old_template.startswith(new_template)
        if new_template == old_template or not (is_cut or (flaw and old_template)):
            return new
        cause = flaw or ("it is only the beginning of the engine's" if new_template else "it is missing")
        warning = f"The engine keeps its chat template, because the checkpoint's cannot be used: {cause}."
        # The template writes the special tokens that came with it, and ends a turn with one of them.
        return replace(
            new,
            chat=replace(self.chat, sampling=new.chat.sampling),
            tokenizer=self.tokenizer,
            stop_token_ids=stop_token_ids(checkpoint.summary, self.tokenizer),
            warnings=(*weight_warnings(checkpoint.folder), warning),
            kept_chat_template=True,
        )
