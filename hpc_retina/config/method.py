"""How a method is declared: its settings, its presets and its `MethodSpec`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from hpc_retina.config.base import Added, Seed, Settings
from hpc_retina.config.meanings import Meanings

if TYPE_CHECKING:
    from hpc_retina.training.method import Method


class Pretrained:
    """Marks a setting that names pretrained weights: a model on Hugging Face, a folder or a run."""


class MethodConfig(Settings):
    """A method's settings. A subclass's defaults are its `default` preset, and its docstring is
    the help of its `train` command."""

    modality: ClassVar[str] = "fundus"
    """What the method trains on: "fundus" or "oct"."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}
    """What each preset changes in the defaults."""
    preset_help: ClassVar[Mapping[str, str]] = {}
    """What each preset other than `default`, `cpu` and `smoke` is for."""

    images: PositiveInt
    """Length of training, in images seen. Raising it continues a finished run."""
    batch_size: PositiveInt = 32
    """Global batch size: images per step, over all workers together."""
    seed: Seed = 0
    """Random seed for the initial weights, the order of the images and all noise."""
    ema_halflife: NonNegativeFloat = 0
    """Half-life, in images, of the exponential moving average (EMA) of the weights that is saved
    as the model. 0 turns the average off."""
    max_grad_norm: Annotated[PositiveFloat | None, Added(before=None)] = None
    """Clip the norm of each optimiser's gradient to this value (default: no clipping)."""
    validations: PositiveInt = 20
    """How many times the run is validated and saves a grid of samples."""

    @property
    def variant(self) -> str | None:
        """The key in `MethodSpec.variants` of the class that trains these settings, if any."""
        return None

    def unused_settings(self) -> dict[str, str]:
        """The settings that have no effect here, each with the flag that makes it so.

        Giving one of them is an error, so that no flag is accepted and then ignored.
        """
        return {}

    def pretrained(self) -> dict[str, str]:
        """The pretrained weights that the method needs, by the name of their setting."""
        unused = self.unused_settings()
        values = {name: getattr(self, name) for name in self.marked(Pretrained)}
        return {name: value for name, value in values.items() if value and name not in unused}


class FundusConfig(MethodConfig):
    """The settings of a method that trains on fundus photographs."""

    max_size: ClassVar[int] = 1024
    """The largest side that the method trains at."""

    size: Annotated[int, Field(ge=16, le=1024)] | None = None
    """Side in pixels that the model trains at (default: the side of the set's images)."""


@dataclass(frozen=True)
class Objective:
    """A validation metric that `tune` can optimise. It must not depend on the loss weights."""

    sign: int
    """1 where more is better, -1 where less is."""
    idle: float | None = None
    """The score of a model that does nothing."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Settings that it needs in order to be measured. A search applies them to its preset."""


@dataclass(frozen=True)
class TradeOff:
    """Two validation metrics, both better when higher, that a search's report plots together."""

    x: str
    x_label: str
    y: str
    y_label: str
    x_needed: float
    """The least `x` that is acceptable, drawn as a line."""


@dataclass(frozen=True)
class MethodSpec:
    """Declares a method to `train`, `tune` and the commands that load its models.

    A class, or `meanings`, may be given as "module:name", so that `--help` does not import torch.
    """

    name: str
    config: type[MethodConfig]
    method: "type[Method[Any, Any]] | str"
    objectives: Mapping[str, Objective] = field(default_factory=dict)
    """By the names that `Method.validate` gives them. The first is the default."""
    variants: "Mapping[str, type[Method[Any, Any]] | str]" = field(default_factory=dict)
    """Other classes, such as published baselines, chosen by `MethodConfig.variant`."""
    fixed_in_search: tuple[str, ...] = ("size",)
    """Settings that change what the objective is measured on, so that `tune` may not vary them."""
    not_inherited: tuple[str, ...] = ()
    """Settings that choose a run's images or labels, and that --init therefore does not pass on."""
    trade_off: TradeOff | None = None
    meanings: Meanings | str = field(default_factory=dict)
    """What its losses and validation measures mean, for reports."""

    def measure_meanings(self) -> Meanings:
        return resolve_name(self.meanings) if isinstance(self.meanings, str) else self.meanings

    def method_class(self, config: MethodConfig) -> "type[Method[Any, Any]]":
        """The class that trains `config`."""
        return _imported(self.variants[config.variant] if config.variant else self.method)

    def method_classes(self) -> "list[type[Method[Any, Any]]]":
        return [_imported(method) for method in (self.method, *self.variants.values())]


def _imported(method: "type[Method[Any, Any]] | str") -> "type[Method[Any, Any]]":
    return resolve_name(method) if isinstance(method, str) else method
