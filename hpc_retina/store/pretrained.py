"""Pretrained weights. They are downloaded where a command is typed, never inside a job."""

import os
from pathlib import Path

from hpc_retina.builtin import locate
from hpc_retina.console import say
from hpc_retina.errors import UserError
from hpc_retina.store.manifests import RUN

CONFIG, WEIGHTS = "config.json", "model.safetensors"
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}
"""The commit of each default model, so that a later upload cannot change a result."""


class Unreachable(UserError):
    """The weights are neither in the cache nor downloadable."""


def fetch(name_or_folder: str, *, download: bool = True) -> Path:
    """The folder with a model's files. The network is not used if they are in the cache."""
    folder = locate(name_or_folder)
    if (folder / RUN).is_file():  # a model that `train` made
        return folder
    if folder.is_dir():
        for name in (CONFIG, WEIGHTS):
            if not (folder / name).is_file():
                raise UserError(f"{folder} has no {name}. Copy it from the model's page.")
        return folder
    # What is plainly a path must not be sent to the hub as a name.
    if name_or_folder.count("/") != 1 or name_or_folder[0] in "./~" or folder.parent.is_dir():
        raise UserError(f"{folder} does not exist. Check the path of the pretrained weights.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision = REVISIONS.get(name_or_folder)
    cached = [
        try_to_load_from_cache(name_or_folder, name, revision=revision)
        for name in (CONFIG, WEIGHTS)
    ]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    if not download:
        raise Unreachable(
            f"{name_or_folder} is not in Hugging Face's cache as this node sees it.\n"
            "Repeat the command, which fetches it where it is typed."
        )
    say(f"Downloading {name_or_folder} from Hugging Face. No data of yours is sent.")
    try:
        hf_hub_download(name_or_folder, CONFIG, revision=revision)
        return Path(hf_hub_download(name_or_folder, WEIGHTS, revision=revision)).parent
    except Exception as error:  # the client's errors have no common base
        raise Unreachable(
            f"{name_or_folder} could not be downloaded ({type(error).__name__}).\n"
            f"Check the name, or fetch its {CONFIG} and {WEIGHTS} on another machine and pass "
            "their folder in place of the name."
        ) from None
