import pytest
import torch
from safetensors.torch import save_file
from support import training_data

from hpc_retina import UserError, load_model, train
from hpc_retina.registry import method_spec
from hpc_retina.training.method import Sampler
from hpc_retina.training.presets import resolve_config
from hpc_retina.training.step import Step


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """Two stages with random weights, named as ResNet-18's are."""
    torch.manual_seed(0)
    layers = {("conv1", "bn1"): (64, 3, 7)}
    layers["layer2.0.downsample.0", "layer2.0.downsample.1"] = 128, 64, 1
    for block, width in (("1.0", 64), ("1.1", 64), ("2.0", 128), ("2.1", 128)):
        for n in (1, 2):
            inputs = 64 if (block, n) == ("2.0", 1) else width
            layers[f"layer{block}.conv{n}", f"layer{block}.bn{n}"] = width, inputs, 3
    weights = {}
    for (name, norm), (outputs, inputs, side) in layers.items():
        weights[f"{name}.weight"] = torch.randn(outputs, inputs, side, side) / side / inputs**0.5
        weights |= {f"{norm}.{part}": torch.ones(outputs) for part in ("weight", "running_var")}
        weights |= {f"{norm}.{part}": torch.zeros(outputs) for part in ("bias", "running_mean")}
    folder = tmp_path_factory.mktemp("resnet")
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return str(folder)


@pytest.mark.parametrize("name", ["gan", "vessel-gan"])
def test_the_heads_learn_and_the_resnet_does_not(name, resnet, data_for):
    config = resolve_config(name, "smoke", None, {"resnet_features": True, "resnet": resnet})
    data = training_data(name, config, data_for(name))
    method = method_spec(name).method_class(config)(config, data)
    method.optimizers = method.make_optimizers()
    before = {key: weight.clone() for key, weight in method.named_parameters()}
    batch = {k: torch.from_numpy(v) for k, v in method.batch(Sampler(0, range(4))).items()}
    method.step(batch, Step(0, 0, 4, slice(0, 4), None, torch.Generator(), lambda tensors: None))
    moved = {key for key, weight in method.named_parameters() if not weight.equal(before[key])}
    assert any("feature_heads" in key for key in moved)
    assert any("resnet" in key for key in before) and not any("resnet" in key for key in moved)


def test_a_run_with_them_continues_and_its_model_holds_no_resnet(resnet, data, tmp_path):
    options = {"data": data, "preset": "smoke", "resnet_features": True, "resnet": resnet}
    for images in (16, 32):
        run = train("gan", condition="quality", images=images, out=tmp_path, **options)
    assert not any("resnet" in key for key in load_model(run).state_dict())


def test_other_weights_are_refused(backbone, data, tmp_path):
    options = {"preset": "smoke", "resnet_features": True, "resnet": str(backbone[0])}
    with pytest.raises(UserError, match="does not hold ResNet-18"):
        train("gan", data=data, out=tmp_path, **options)
