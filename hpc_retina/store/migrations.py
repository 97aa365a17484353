"""The upgrade path: how each kind of stored file is brought from one format to the next.

A kind's current format is one more than its number of migrations. To change what a file holds,
append a function to its entry in `MIGRATIONS`. Files are migrated in memory as they are read.

A new setting needs no migration: it is declared with `Added`, which gives its value in the
folders that were made before it existed.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hpc_retina.store.atomic import read_json

Content = dict[str, Any]

_FORMAT_1_DEFAULTS = Path(__file__).with_name("format1_defaults.json")
"""The presets, default flags and shipped files of format 1, whose folders did not record them."""
_FORMAT_1_METHODS = ("gan", "vae", "enhancer", "grader", "layers")
_RENAMED_IN_FORMAT_2 = {
    "rate": "lr",
    "generator_rate": "generator_lr",
    "discriminator_rate": "discriminator_lr",
    "critic_rate": "critic_lr",
    "average_images": "ema_halflife",
    "momentum": "adam_beta1",
}


def _rename(name: str) -> str:
    """Format 2's name for a setting, or for a search dimension such as `space.rate`."""
    prefix, dot, setting = name.rpartition(".")
    plain = setting.strip().lower().replace("-", "_")
    return prefix + dot + _RENAMED_IN_FORMAT_2.get(plain, setting)


def _rename_keys(table: Any) -> Any:
    if not isinstance(table, dict):  # a mistake in a typed file, which validation reports
        return table
    renamed = {_rename(name): value for name, value in table.items()}
    return renamed if len(renamed) == len(table) else table  # one setting under both names


def _rename_in_baselines(baselines: Any) -> Any:
    if not isinstance(baselines, dict):
        return baselines
    return {title: _rename_keys(values) for title, values in baselines.items()}


def _config_1_to_2(config: Content) -> Content:
    return _rename_keys(config) if config["method"] in _FORMAT_1_METHODS else config


def _space_1_to_2(space: Content) -> Content:
    if str(space.get("method")).strip().lower() not in _FORMAT_1_METHODS:
        return space
    renames = {"settings": _rename_keys, "space": _rename_keys, "baselines": _rename_in_baselines}
    return {key: renames[key](value) if key in renames else value for key, value in space.items()}


def _recipe_1_to_2(recipe: Content) -> Content:
    settings = _rename_keys(recipe["settings"])
    if recipe["command"] == "tune":
        settings["searched"] = [_rename(name) for name in settings["searched"]]
        settings["baselines"] = _rename_in_baselines(settings["baselines"])
    defaults = {
        key: _space_1_to_2(values) if key.startswith("tune_spaces/") else _rename_keys(values)
        for key, values in read_json(_FORMAT_1_DEFAULTS).items()
    }
    recipe.pop("unsettled", None)
    return {**recipe, "settings": settings, "defaults": defaults}


def _set_1_to_2(manifest: Content) -> Content:
    return {**manifest, "predictions": []} if manifest.get("kind") == "images" else manifest


def _search_1_to_2(search: Content) -> Content:
    if "best" not in search:  # some other program's search.json
        return search
    best = {**search["best"], "values": _rename_keys(search["best"]["values"])}
    return {**search, "best": best, "importance": _rename_keys(search["importance"])}


def _trial_1_to_2(trial: Content) -> Content:
    return {**trial, "values": _rename_keys(trial["values"])}


def _export_1_to_2(export: Content) -> Content:
    pictures = {"images": export["count"]} if export["of"] == "images" else {}
    return {**export, "files": {f"{export['of']}.csv": 1, **pictures}}


def _ledger_1_to_2(ledger: Content) -> Content:
    return {**ledger, "rules": 1, "cohort": ""}


def _seen_1_to_2(seen: Content) -> Content:
    return {**seen, "cohorts": {}}


def _attempt_1_to_2(attempt: Content) -> Content:
    attempt["distributed"] = attempt.pop("gang")
    return attempt


def _checkpoint_1_to_2(checkpoint: Content) -> Content:
    prefixes = {"average": "ema", "kept": "best"}
    tensors = {}
    for name, tensor in checkpoint["tensors"].items():
        prefix, _, rest = name.partition(".")
        tensors[f"{prefixes.get(prefix, prefix)}.{rest}"] = tensor
    counters = {name.replace("kept_", "best_"): n for name, n in checkpoint["counters"].items()}
    return {**checkpoint, "tensors": tensors, "counters": counters}


MIGRATIONS: Mapping[str, Sequence[Callable[[Content], Content]]] = {
    # Manifests: the file that a folder gets last. Each holds a recipe, with a format of its own.
    "set": [_set_1_to_2],
    "run": [],
    "search": [_search_1_to_2],
    "result": [],
    "export": [_export_1_to_2],
    "recipe": [_recipe_1_to_2],
    # In sets and results
    "shard": [],
    "ledger": [_ledger_1_to_2],
    "sources": [],
    "part": [],
    # In runs and searches. The content of a safetensors file is its header, plus "tensors".
    "model": [],
    "checkpoint": [_checkpoint_1_to_2],
    "seen": [_seen_1_to_2],
    "screen": [],
    "traced": [],
    "trial": [_trial_1_to_2],
    "trial result": [],
    "tracking": [],
    # TOML files that users edit too. One that states no format has format 1.
    "config": [_config_1_to_2],
    "space": [_space_1_to_2],
    # In job/ and the cache
    "attempt": [_attempt_1_to_2],
    "progress": [],
    "versions": [],
    "features": [],
}
