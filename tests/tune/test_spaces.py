import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_files

from hpc_retina import UserError
from hpc_retina.store.trials import Result, Trial
from hpc_retina.tune.figures import pareto_front
from hpc_retina.tune.proposals import importances, propose, should_stop_early
from hpc_retina.tune.space import load_space

HEAD = 'method = "enhancer"\npreset = "smoke"\n'


def space_of(text, folder, head=HEAD):
    return load_space(write_files(folder, {"s.toml": head + text}) / "s.toml", {}, {})


def play(space, score, folder):
    """The trials of a search in which none is trained."""
    trials = []
    while len(trials) < space.trials:
        name, values = propose(space, trials)
        result = Result("complete", 64, score(space.config(values)))
        trials.append(Trial(folder / str(len(trials)), values, 64, name, result=result))
    return trials


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[space]\ntransport_wieght = [1, 2]", "Did you mean transport_weight"),
        ("trails = 3\n[space]\ndepth = [1, 2]", "Did you mean trials"),
        ("[settings]\nimgs = 3\n[space]\ndepth = [1, 2]", "Did you mean images"),
        ("[space]\ndepth = { low = 3, high = 1 }", "must be below high"),
        ("[space]\ndepth = { min = 1, max = 3 }", "low is required"),
        ("[space]\ndepth = { low = 1.5, high = 3 }", "valid integer"),
        ("[space]\ndepth = { low = 1, high = 3, step = 0.5 }", "whole numbers"),
        ("[space]\nidentity_weight = { low = 0, high = 3, log = true }", "begin above 0"),
        ("[space]\nidentity_weight = { low = -1, high = 3 }", "greater than or equal to 0"),
        ("[space]\nstandard_share = { low = 0, high = 3 }", "less than or equal to 1"),
        ("[space]\nattention = { low = 0, high = 1 }", "is no number"),
        ('[space]\noptimizer = ["adam", "sgd"]', "'adam' or 'rmsprop'"),
        ("[space]\ndepth = []", "at least 1 item"),
        ("[space]\ndepth = [1, 1]", "given twice"),
        ("[space]\ndepth = 2", "belongs under \\[settings\\]"),
        ("[space]\nwidths.5 = [4, 8]", "names no part of widths"),
        ('[space]\nwidths = [[4], [8]]\n"widths.0" = [4, 8]', "search the same setting"),
        ("[space]\nsize = [16, 32]", "could not be compared"),
        ('objective = "transport"\n[space]\ndepth = [1, 2]', "is no objective"),
        ('search = "grid"\n[space]\ncolour_weight = { low = 1, high = 2 }', "needs choices"),
        ("trial_workers = 4\n[space]\nbatch_size = [2, 8]", "cannot share a batch of 2"),
        ("trials = 100000\n[space]\ndepth = [1, 2]", "less than or equal to 2000"),
        ("[space]\ndepth = [1, 2]\n[baselines.old]\ndeep = 1", "Did you mean depth"),
        ("", "space is required"),
    ],
)
def test_a_bad_space_is_refused_with_its_cause(text, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        space_of(text, tmp_path)


def test_a_space_reads_the_same_however_it_is_typed(tmp_path):
    clean = "[space]\ntransport_weight = { low = 1, high = 9 }\nwidths.0 = [2, 4]"
    typed = (
        '\ufeffMethod = "Enhancer"\r\nPRESET = " smoke"\r\n\r\n[Space.Transport-Weight]\r\n'
        'Low = "1"\r\nHIGH = 9.0\r\n[Space.widths]\r\n0 = { Choices = ["2", 4.0] }\r\n'
    )
    assert space_of(typed, tmp_path, head="").recorded() == space_of(clean, tmp_path).recorded()


def test_a_grid_has_each_point_once_with_nested_settings_and_the_base(tmp_path):
    text = """search = "grid"
        [space]
        widths.1 = { low = 4, high = 12, step = 4 }
        source.quality = [["reject"], ["reject", "usable"]]
    """
    space = space_of(text, tmp_path)
    configs = [space.config(trial.values) for trial in play(space, lambda config: 0, tmp_path)]
    assert configs[0] == space.base
    assert sorted((c.widths, len(c.source["quality"])) for c in configs) == [
        ([4, width], count) for width in (4, 8, 12) for count in (1, 2)
    ]
    assert not space.rungs


@pytest.mark.parametrize("search", ["optuna", "random"])
def test_a_small_space_is_exhausted_without_a_repeat(search, tmp_path):
    text = (
        f'search = "{search}"\n[space]\ndepth = {{ low = 1, high = 4 }}\nattention = [true, false]'
    )
    space = space_of(text + '\n[settings]\ngenerator = "relighting"', tmp_path)
    configs = [space.config(t.values) for t in play(space, lambda config: config.depth, tmp_path)]
    assert len(configs) == len({(config.depth, config.attention) for config in configs}) == 8


def test_optuna_closes_in_on_the_best_and_names_the_setting_that_matters(tmp_path):
    text = """trials = 30
        [space]
        transport_weight = { low = 0, high = 100 }
        penalty_weight = { low = 1, high = 100, log = true }
        [baselines.outside]
        penalty_weight = 0
    """
    space = space_of(text, tmp_path)
    trials = play(space, lambda config: -abs(config.transport_weight - 80), tmp_path)
    assert [trial.name for trial in trials[:3]] == ["base", "outside", ""]
    late = sorted(-trial.result.objective for trial in trials[15:])
    assert late[7] < 15  # at random, the median would be 30
    assert importances(space, trials)["transport_weight"] > 0.8


def test_a_trial_is_stopped_only_at_a_rung_and_only_in_the_worse_half(tmp_path):
    space = space_of("[space]\ndepth = [1, 2]", tmp_path)

    def trial(number, *curve, name=""):
        return Trial(tmp_path / str(number), {}, 100, name, list(curve))

    rivals = [trial(number, (25, number), (50, number)) for number in (1, 2, 3)]
    assert should_stop_early(space, trial(9, (25, 1.5)), lambda: rivals)
    assert not should_stop_early(space, trial(9, (25, 2.5)), lambda: rivals)
    assert not should_stop_early(space, trial(9, (10, 0)), lambda: rivals)
    assert not should_stop_early(space, trial(9, (25, 9), (40, 0)), lambda: rivals)
    assert not should_stop_early(space, trial(9, (100, 0)), lambda: rivals)
    assert not should_stop_early(space, trial(9, (25, 0), name="base"), lambda: rivals)
    assert not should_stop_early(space, trial(9, (25, 0)), lambda: rivals[:1])


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6))))
def test_the_front_holds_just_the_points_that_none_beats(points):
    unbeaten = {
        p for p in points if not any(q != p and min(q[0] - p[0], q[1] - p[1]) >= 0 for q in points)
    }
    assert pareto_front(points) == sorted(unbeaten)
