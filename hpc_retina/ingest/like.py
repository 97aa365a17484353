"""`ingest --like SET`: another tool's versions of a set's images, stored pixel for pixel."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpc_retina.cluster.jobs import Recipe
from hpc_retina.cluster.outputs import SetJob
from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.config import IngestSettings
from hpc_retina.ingest.export_table import ExportTable, safe_name
from hpc_retina.ingest.file_index import FileIndex
from hpc_retina.ingest.fundus.reading import decode_photograph
from hpc_retina.ingest.names import pattern_groups
from hpc_retina.ingest.sources import Entry, Listing, Reader
from hpc_retina.store.atomic import digest
from hpc_retina.store.lineage import inherited_facts
from hpc_retina.store.sets import ImageSet, finish_set
from hpc_retina.store.shards import ShardWriter, write_shard


@dataclass
class AlignedIngestion(SetJob):
    """Writes a set with another set's rows, fields of view and masks, and with the files' pixels.

    Cropping the files again would move them by a fraction of a pixel, which scores as harm.
    """

    options: IngestSettings
    listing: Listing

    command = "ingest"

    @cached_property
    def template(self) -> ImageSet:
        assert self.options.like
        return ImageSet(self.options.like)

    @cached_property
    def _files(self) -> dict[int, Entry]:
        """By position in the template, the file that is named for that image."""
        by_name = {self._renamed(entry): entry for entry in self.listing.images}
        index, files = FileIndex(by_name), dict[Entry, int]()
        exports = [ExportTable(self.template, [], hide_names) for hide_names in (False, True)]
        ids: dict[Any, str] = self.template.table["id"].to_dict()
        # Ids with folders go first, so that b/1.png is not taken for the image 1.
        for position, image_id in sorted(ids.items(), key=lambda row: -row[1].count("/")):
            names = dict.fromkeys([image_id, *(table.exported_id(image_id) for table in exports)])
            matches = (index.find(f"{safe_name(name)}.png") for name in names)
            named = [
                by_name[entry] for match in matches if not match.root for entry in match.entries
            ]
            candidates = [entry for entry in named if entry not in files]
            in_images = [entry for entry in candidates if "images" in entry.name.split("/")]
            candidates = in_images or candidates  # not an export's masks
            if len(candidates) > 1:
                first, second = candidates[:2]
                raise UserError(
                    f"Both {first.name} and {second.name} could be the image {image_id}.\n"
                    "Give only the folder with the tool's results, or choose them with --pattern."
                )
            files |= dict.fromkeys(candidates, position)
        if not files:
            raise UserError(
                f"No file is named for an image of {self.template.path}, such as "
                f"{self.template.table['id'].iloc[0]}.\nKeep the names that `export` wrote, or "
                "pass a --pattern whose first group is the id, such as '^(.+)_enhanced$'."
            )
        return dict(sorted((position, entry) for entry, position in files.items()))

    def _renamed(self, entry: Entry) -> Entry:
        """The entry under the id that --pattern finds in its name, or under none that fits."""
        if not self.options.pattern:
            return entry
        groups = pattern_groups(entry, self.options.pattern)
        stem = groups.get("patient") or next(iter(groups.values()), f"{entry.stem}\0")
        return replace(entry, name=f"{entry.name.rpartition('/')[0]}/{stem}.png".lstrip("/"))

    @cached_property
    def _shards(self) -> dict[int, list[int]]:
        """For each of the template's shards that has files, their positions."""
        starts = [self.template.shard_start(n) for n in range(len(self.template.shards))]
        shards = defaultdict(list)
        for position in self._files:
            shards[int(np.searchsorted(starts, position, side="right")) - 1].append(position)
        return shards

    def settings(self) -> dict[str, Any]:
        return {"pattern": self.options.pattern}

    def inputs(self) -> dict[str, Any]:
        # A tool that is run again writes the same names, and often the same sizes.
        files = [(e.name, e.size, e.files[0].stat().st_mtime_ns) for e in self._files.values()]
        return {"data": self.template.identity, "files": digest(files)}

    def shard_count(self) -> int:
        return len(self._shards)

    def plan(self) -> list[str]:
        return [f"Storing {len(self._files):,} files as the images of {self.template.path}."]

    def estimate(self) -> tuple[int, int]:
        return len(self._files) * 3 * self.template.size**2, self.shard_count() + 3

    def make(self, index: int, path: Path) -> None:
        template = self.template
        shard, positions = list(self._shards.items())[index]
        rows: dict[Any, dict[Any, Any]] = template.all_rows(shard).to_dict("index")
        with (
            write_shard(path, template.size, annotations=template.annotations) as writer,
            closing(Reader()) as reader,
        ):
            for position in positions:
                try:
                    self._store(writer, position, rows[position], reader.read)
                except Unusable as reason:
                    writer.skip(self._files[position].name, str(reason))

    def _store(
        self,
        writer: ShardWriter,
        position: int,
        row: dict[str, Any],
        read: Callable[[Entry], bytes],
    ) -> None:
        template = self.template
        image = decode_photograph(read(self._files[position])).image
        if image.size != (template.size, template.size):
            raise Unusable(
                f"it is {image.width} x {image.height} px, and --like needs {template.size} x "
                f"{template.size}: run the tool on an export of that set, and keep the size"
            )
        fov = template.mask(position)
        drawn = [name for name in template.annotations if row[f"has_{name}"]]
        annotations = {name: template.annotation(name, position) for name in drawn}
        writer.add(np.asarray(image) * fov[..., None], fov, row, annotations)

    def finish(self, recipe: Recipe) -> None:
        used, reason = set(self._files.values()), "it is named for no image of the --like set"
        strays = [(entry.name, reason) for entry in self.listing.images if entry not in used]
        notes = []
        if lacking := len(self.template.table) - len(used):
            notes.append(f"Images of {self.template.path.name} without a file: {lacking:,}.")
        facts = inherited_facts(self.template, self.out)
        skipped = [*self.listing.skipped, *strays]
        finish_set(self.out, self.parts(), recipe, notes=notes, skipped=skipped, **facts)
