"""Splits come from a fixed hash of the patient, so adding files moves nobody."""

import hashlib

SPLITS = ("train", "val", "test")
_TRAIN_SHARE, _VAL_SHARE = 0.70, 0.15


def split_of(patient: str) -> str:
    """70/15/15, whatever the letter case of the patient's id."""
    position = int.from_bytes(hashlib.sha256(patient.casefold().encode()).digest()[:8]) / 2**64
    return SPLITS[(position >= _TRAIN_SHARE) + (position >= _TRAIN_SHARE + _VAL_SHARE)]


def settle_split(patient: str, official: str | None, val_is_given: bool) -> str:
    """An `official` split stands. Unless it has a `val` part, one is hashed out of its `train`."""
    hashed = split_of(patient)
    if official == "train" and hashed == "val" and not val_is_given:
        return "val"
    return official or hashed
