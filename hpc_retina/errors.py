"""The error that reaches users as a message instead of a traceback."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import takewhile
from pathlib import Path

_PACKAGE = Path(__file__).parent


class UserError(Exception):
    """Something the user can put right. The text names the thing, the cause and the next move."""

    def _render_traceback_(self) -> list[str]:
        """What IPython and Jupyter show: the caller's own lines and the message."""
        frames = traceback.extract_tb(self.__traceback__)[1:]  # the first is IPython's
        callers = takewhile(lambda frame: not Path(frame.filename).is_relative_to(_PACKAGE), frames)
        lines = [line.rstrip() for line in traceback.format_list(list(callers))]
        return [*lines, f"{type(self).__name__}: {self}"]


class DamagedFile(UserError):
    """A stored file is not as it was written."""


class TrainingFailed(UserError):
    """These settings cannot be trained: they diverge, or need more memory than there is."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest of `choices`, or all of them."""
    known = sorted(choices)
    close = get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


_SYNONYMS = {
    "images": "epochs epoch num_epochs max_epochs n_epochs steps max_steps iterations iters kimg",
    "lr": "learning_rate rate",
    "generator_lr": "lr learning_rate rate generator_rate generator_learning_rate lr_g g_lr glr",
    "discriminator_lr": "discriminator_rate discriminator_learning_rate lr_d d_lr dlr",
    "critic_lr": "critic_rate critic_learning_rate discriminator_lr lr_d d_lr",
    "ema_halflife": "ema ema_decay ema_kimg average_images",
    "adam_beta1": "momentum beta1 betas",
    "max_grad_norm": "grad_clip gradient_clip clip_grad_norm gradient_clip_val clip",
    "batch_size": "bs batch",
    "size": "resolution image_size img_size",
    "out": "output output_dir outdir out_dir save_dir",
    "data": "dataset data_dir input",
    "init": "finetune fine_tune pretrained checkpoint weights",
    "precision": "amp bf16 fp16 mixed_precision",
    "count": "n num num_images num_samples samples",
}
"""For some settings, what other tools call them."""


def suggest_setting(name: str, settings: Iterable[str]) -> str:
    """As `suggest`, but it also knows other tools' names. Flags are answered with flags."""
    is_flag = name.startswith("-")
    typed, known = name.lstrip("-").replace("-", "_").lower(), set(settings)
    meant = [own for own, others in _SYNONYMS.items() if own in known and typed in others.split()]
    if not (meant := meant or get_close_matches(typed, sorted(known), n=1)):
        return "See --help." if is_flag else suggest(typed, known)
    return f"Did you mean {'--' + meant[0].replace('_', '-') if is_flag else meant[0]}?"


def describe(error: BaseException) -> str:
    """What to tell the user about an error, without a traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted. Repeat the command to continue."
    if isinstance(error, OSError):
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return f"{cause}.\nPut that right and repeat the command: finished work is kept."
    return f"{type(error).__name__}: {error}"
