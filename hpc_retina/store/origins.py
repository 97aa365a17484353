"""Which folders differ only by seed or fold. Quick to import.

Each finished folder's recipe records the `Origin` of its input sets and runs. So a result still
knows the seed of the model behind it, also after that run has been moved or deleted.
"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hpc_retina.store.atomic import digest
from hpc_retina.store.manifests import RUN, SET, find_manifest


@dataclass(frozen=True)
class Origin:
    """How a folder came about, through all the commands behind it."""

    family: str
    """A checksum of every setting and input, except the seeds and the number of the fold."""
    seeds: list[int] = field(default_factory=list)
    fold: str = ""
    """Such as "2/5", if a model behind it was trained with --fold."""


def with_origins(recipe: Mapping[str, Any], inputs: Iterable[Path]) -> dict[str, Any]:
    """`recipe`, with the origin of each set and run among `inputs`, by its identity."""
    origins = {}
    for name, manifest in filter(None, map(find_manifest, inputs)):
        if name == RUN:
            origins[manifest["model_sha256"]] = origin_of(manifest["recipe"])
        elif name == SET:
            identity = digest([shard["sha256"] for shard in manifest["shards"]])
            ingested = manifest["recipe"]["command"] == "ingest"
            origins[identity] = Origin(identity) if ingested else origin_of(manifest["recipe"])
    return {**recipe, "origins": {key: asdict(origin) for key, origin in origins.items()}}


def origin_of(recipe: Mapping[str, Any]) -> Origin:
    """The origin of the folder that `recipe` made."""
    settings = dict(recipe["settings"])
    seed, fold = settings.pop("seed", None), settings.pop("fold", None) or ""
    inputs = {
        name: [input_origin(recipe, item) for item in (value if type(value) is list else [value])]
        for name, value in sorted(recipe["inputs"].items())
    }
    origins = [origin for listed in inputs.values() for origin in listed]
    families = {name: [origin.family for origin in listed] for name, listed in inputs.items()}
    seeds = [number for origin in origins for number in origin.seeds]
    return Origin(
        family=digest([recipe["command"], settings, families, fold.partition("/")[2]]),
        seeds=seeds if seed is None else [*seeds, seed],
        fold=fold or next((origin.fold for origin in origins if origin.fold), ""),
    )


def input_origin(recipe: Mapping[str, Any], identity: object) -> Origin:
    """The origin of one input. Where none is recorded, the input is a family of its own."""
    recorded = recipe.get("origins", {}).get(str(identity))
    return Origin(**recorded) if recorded else Origin(str(identity))
