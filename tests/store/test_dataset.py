import pytest
import torch
from torch.utils.data import DataLoader

from hpc_retina import UserError, open_set


def mirrored_with_its_vessels(item):
    return item["image"].flip(-1) / 255, item["annotations"]["vessels"].flip(-1)


def test_a_transform_changes_whole_items_in_a_dataloaders_workers(marked):
    plain = open_set(marked, "split=test")
    changed = open_set(marked, "split=test", transform=mirrored_with_its_vessels)
    loader = DataLoader(changed, len(plain), num_workers=1, multiprocessing_context="fork")
    ((images, vessels),) = loader
    assert torch.equal(images.flip(-1), torch.stack([item["image"] for item in plain]) / 255)
    assert torch.equal(vessels[0].flip(-1), plain[0]["annotations"]["vessels"])


def test_scans_are_transformed_and_batched(scans):
    batch = next(iter(DataLoader(open_set(scans), 2)))
    middles = open_set(scans, transform=lambda item: item["bscans"][0])
    assert torch.equal(batch["bscans"][1, 0], middles[1])


def test_a_transform_that_works_in_place_does_not_change_the_set(data):
    dataset = open_set(data, transform=lambda item: item["image"].add_(1))
    assert torch.equal(dataset[0], dataset[0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"where": "quality"}, "COLUMN=VALUE"),
        ({"where": 3}, "where"),
        ({"transform": [abs]}, "must be a function"),
        ({"transform": lambda item: None}, "returned None"),
    ],
)
def test_wrong_arguments_are_user_errors(data, arguments, cause):
    with pytest.raises(UserError, match=cause):
        open_set(data, **arguments)[0]
