import pytest
from support import ROOT

from hpc_retina.config.base import Positional, flag
from hpc_retina.registry import BUILT_IN_METHODS, COMMANDS, method_spec
from tools.generate import GENERATED
from tools.settings_reference import settings_reference


@pytest.mark.parametrize("name", GENERATED)
def test_generated_files_are_up_to_date(name):
    assert (ROOT / name).read_text(encoding="utf-8") == GENERATED[name](), "run `make generated`"


def test_the_reference_explains_every_setting():
    text = settings_reference()
    declarations = [command.settings for command in COMMANDS.values()]
    for settings in declarations + [method_spec(name).config for name in BUILT_IN_METHODS]:
        for name in settings.model_fields:
            shown = name.upper() if name in settings.marked(Positional) else flag(name)
            assert f"| `{shown}` |" in text
            assert settings.about(name), f"{settings.__name__}.{name} has no docstring"
