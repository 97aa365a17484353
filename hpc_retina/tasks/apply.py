"""What the sweeps that change each image of a set have in common."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.outputs import SetJob
from hpc_retina.store.lineage import inherited_origin
from hpc_retina.store.sets import ImageSet, finish_set
from hpc_retina.store.shards import write_shard
from hpc_retina.training.devices import thread_map

_PIXELS_AT_ONCE = 2**22

Row = Mapping[str, Any]


class DerivedSetJob(SetJob):
    """A set with the rows, columns and masks of its source, and changed images."""

    @property
    @abstractmethod
    def source(self) -> ImageSet:
        """The input; implement it as a `cached_property`."""

    @abstractmethod
    def change(self, image: np.ndarray, mask: np.ndarray, row: Row) -> tuple[np.ndarray, Row]:
        """The new uint8 image and any further columns. Several threads call it at once."""

    @cached_property
    def _source_shards(self) -> list[int]:
        return list(self.source.shard_counts)

    def shard_count(self) -> int:
        return len(self._source_shards)

    def plan(self) -> list[str]:
        return [self.source.describe()]

    def estimate(self) -> tuple[int, int]:
        return self.source.matching_bytes(), self.shard_count() + 3

    def rows(self, shard: int) -> pd.DataFrame:
        return self.source.shard_table(shard)

    def make(self, index: int, path: Path) -> None:
        source, table = self.source, self.rows(self._source_shards[index])

        def changed(item: tuple[Any, ...]) -> tuple[np.ndarray, np.ndarray, Row]:
            image, mask, row = item
            image, columns = self.change(image, mask, row)
            return image, mask, {**row, **columns}

        rows = zip(table.index, table.to_dict("records"), strict=True)
        items = ((source.image(at), source.mask(at), row) for at, row in rows)
        with (
            write_shard(path, source.size, annotations=source.annotations) as shard,
            closing(thread_map(changed, items, _PIXELS_AT_ONCE // source.size**2)) as results,
        ):
            for position, (image, mask, row) in zip(table.index, results, strict=True):
                drawn = (name for name in source.annotations if row[f"has_{name}"])
                shard.add(image, mask, row, {n: source.annotation(n, position) for n in drawn})

    def finish(self) -> None:
        synthetic = inherited_origin(self.source.path, self.out)
        finish_set(self.out, self.parts(), self.recipe(), synthetic=synthetic)
