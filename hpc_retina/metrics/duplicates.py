"""Finding the fingerprints that belong to one photograph, also among millions."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hpc_retina.metrics.fingerprints import BITS, DIGITS, TURNED_MIRRORS, UPRIGHT_MIRRORS

MAX_UPRIGHT_DISTANCE = 42
MAX_TURNED_DISTANCE = 64
"""Two fingerprints are of one photograph if either half differs in at most its number of bits."""

_MAX_PAIRS_COMPARED_IN_FULL = 20_000_000
_LOOKUPS = 128
_MAX_KEY_BITS = 16

Indices = NDArray[np.intp]
Codes = NDArray[np.uint64]
"""(4, n): one half of n fingerprints, as words."""


def earlier_copies(fingerprints: Iterable[str]) -> dict[int, int]:
    """For each position that repeats an earlier photograph, the first such position."""
    texts = list(fingerprints)
    firsts: dict[str, int] = {}
    for position, text in enumerate(texts):
        firsts.setdefault(text, position)
    # Exact copies are compared once, or a thousand of one file would make a million pairs.
    distinct, positions = list(firsts), np.array(list(firsts.values()), dtype=np.intp)
    earliest = np.arange(len(texts))
    for first, second in _matching_pairs(distinct, distinct):
        np.minimum.at(earliest, positions[first], positions[second])
    originals = {at: int(earliest[firsts[text]]) for at, text in enumerate(texts) if text}
    return {at: original for at, original in originals.items() if original != at}


def matches_any(fingerprints: Iterable[str], known: Iterable[str]) -> NDArray[np.bool_]:
    """For each fingerprint, whether one of `known` is of the same photograph."""
    queries = list(fingerprints)
    matched = np.zeros(len(queries), dtype=bool)
    for found, _ in _matching_pairs(queries, list(set(known))):
        matched[found] = True
    return matched


def _matching_pairs(
    queries: Sequence[str], known: Sequence[str]
) -> Iterator[tuple[Indices, Indices]]:
    """Batches of (query, known) positions that are of one photograph, with repeats."""
    halves = (UPRIGHT_MIRRORS, MAX_UPRIGHT_DISTANCE), (TURNED_MIRRORS, MAX_TURNED_DISTANCE)
    for half, (mirrors, max_distance) in enumerate(halves):
        query_positions, query_codes = _unpack(queries, half)
        known_positions, known_codes = _unpack(known, half)
        few = len(query_positions) * len(known_positions) <= _MAX_PAIRS_COMPARED_IN_FULL
        search = _compare_all if few else _compare_likely
        for inverted_bits in mirrors:
            mirrored = query_codes ^ np.packbits(inverted_bits).view(np.uint64)[:, None]
            for first, second in search(mirrored, known_codes, max_distance):
                yield query_positions[first], known_positions[second]


def _unpack(fingerprints: Sequence[str], half: int) -> tuple[Indices, Codes]:
    """The positions of the fingerprints that have this half, and its bits."""
    texts = [text[half * DIGITS : (half + 1) * DIGITS] for text in fingerprints]
    words = np.frombuffer(bytes.fromhex("".join(texts)), dtype=np.uint64)
    return np.flatnonzero([bool(text) for text in texts]), words.reshape(-1, BITS // 64).T.copy()


def _distances(first: Codes, second: Codes) -> NDArray[np.uint16]:
    return np.asarray(np.bitwise_count(first ^ second).sum(axis=0, dtype=np.uint16))


def _compare_all(
    queries: Codes, known: Codes, max_distance: int
) -> Iterator[tuple[Indices, Indices]]:
    step = 2**15 // max(known.shape[1], 1) + 1
    for start in range(0, queries.shape[1], step):
        distances = _distances(queries[:, start : start + step, None], known[:, None])
        first, second = np.nonzero(distances <= max_distance)
        yield first + start, second


def _compare_likely(
    queries: Codes, known: Codes, max_distance: int
) -> Iterator[tuple[Indices, Indices]]:
    """Compare only the codes that agree on a random sample of bits (Indyk and Motwani, 1998).

    With the longest samples, a pair 32 bits apart is missed once in a million, one 42 bits apart
    once in 900, and one 64 bits apart once in three. Smaller sets get shorter samples, and so miss
    less.
    """
    rng = np.random.default_rng(0)
    key_bits = min(_MAX_KEY_BITS, max(queries.shape[1], known.shape[1]).bit_length() - 1)
    for _ in range(_LOOKUPS):
        bits = rng.choice(BITS, key_bits, replace=False)
        known_keys = _keys(known, bits)
        order = np.argsort(known_keys, stable=True)
        sizes = np.bincount(known_keys, minlength=2**key_bits)
        keys = _keys(queries, bits)
        active = np.argsort(keys, stable=True)  # in key order, so that memory is read in order
        stop = np.cumsum(sizes)[keys[active]]
        cursor = stop - sizes[keys[active]]
        ours, theirs = queries.take(active, axis=1), known.take(order, axis=1)
        rows = np.arange(len(active))
        while len(rows := rows[cursor[rows] < stop[rows]]):
            distances = _distances(ours.take(rows, axis=1), theirs.take(cursor[rows], axis=1))
            close = rows[distances <= max_distance]
            yield active[close], order[cursor[close]]
            cursor[rows] += 1


def _keys(codes: Codes, bits: NDArray[np.int64]) -> NDArray[np.uint16]:
    keys = np.zeros(codes.shape[1], dtype=np.uint16)
    for bit in bits.tolist():
        keys = keys << 1 | (codes[bit // 64] >> bit % 64).astype(np.uint16) & 1
    return keys
