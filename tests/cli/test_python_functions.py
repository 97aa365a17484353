import inspect
import pickle
import pydoc
import subprocess
import sys

import pytest

import hpc_retina
from hpc_retina import UserError
from hpc_retina.registry import BUILT_IN_METHODS, COMMANDS, method_spec


def test_importing_the_package_and_reading_a_signature_load_nothing_heavy():
    code = (
        "import sys, inspect, hpc_retina; inspect.signature(hpc_retina.train)\n"
        "sys.exit(bool({'torch', 'ray', 'numpy', 'submitit'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_each_setting_with_its_type_and_its_help(command):
    function = getattr(hpc_retina, command)
    parameters = inspect.signature(function).parameters
    text = " ".join(pydoc.plain(pydoc.render_doc(function)).split())
    declarations = [COMMANDS[command].settings]
    if command == "train":
        declarations += [method_spec(method).config for method in BUILT_IN_METHODS]
    for settings in declarations:
        for name in settings.model_fields:
            assert parameters[name].annotation is not inspect.Parameter.empty
            assert f" {name}: " in text


@pytest.mark.parametrize("command", COMMANDS)
def test_arguments_without_keywords_are_those_of_the_command(command):
    def leading(function):
        parameters = inspect.signature(function).parameters.values()
        return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]

    assert leading(getattr(hpc_retina, command)) == leading(COMMANDS[command].function)


def test_packages_do_not_hide_the_functions_of_their_names():
    from hpc_retina.ingest import labels
    from hpc_retina.tune import space

    assert inspect.ismodule(labels) and inspect.ismodule(space)
    for function in (hpc_retina.ingest, hpc_retina.tune):
        assert inspect.isfunction(function)
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_wrong_keyword_is_answered_as_a_wrong_flag_is(tmp_path):
    with pytest.raises(UserError, match="Did you mean images"):
        hpc_retina.train("gan", data=tmp_path, out=tmp_path / "run", epochs=3)


def test_the_package_exports_every_command():
    assert set(hpc_retina.__all__) == {*COMMANDS, "UserError", "load_model", "open_set"}


def test_a_notebook_shows_the_callers_line_and_the_message_only(tmp_path):
    def cell():
        hpc_retina.status(tmp_path, jsn=True)

    with pytest.raises(UserError) as raised:
        cell()
    caller, message = raised.value._render_traceback_()
    assert "hpc_retina.status(tmp_path, jsn=True)" in caller
    assert message == f"UserError: {raised.value}"
