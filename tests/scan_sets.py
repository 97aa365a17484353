"""Small OCT phantoms, and volume sets of them."""

from hpc_retina.phantoms.oct import phantom
from hpc_retina.store.shards import shard_paths
from hpc_retina.store.volumes import finish_volume_set, write_volume_shard


def small_scan(eye, pattern="line", **options):
    return phantom(eye, pattern, **{"rows": 96, "columns": 64, "axial_um": 6.0, **options})


def write_scans(out, volumes, shard_size=6):
    volumes = list(volumes)
    starts = range(0, len(volumes), shard_size)
    shards = shard_paths(out, len(starts))
    for path, start in zip(shards, starts, strict=True):
        with write_volume_shard(path) as shard:
            for volume in volumes[start : start + shard_size]:
                shard.add(volume)
    finish_volume_set(out, shards, {"command": "ingest", "settings": {}, "inputs": {}})
    return out
