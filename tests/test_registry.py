import contextlib
import sys
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Gneiting, wave

import gpframe as gp
from gpframe.plugins.registry import Registry, registry

PLUGIN = """
    import gpframe as gp

    class {name}(gp.Radial):
        def profile(self, r2):
            return (1 + r2) ** -{power}

    @gp.hookimpl
    def gpframe_kernels():
        return [{name}]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs plugin modules where entry points are found, for a registry that has seen none."""
    monkeypatch.setattr(registry, "__dict__", vars(Registry()))
    modules = []

    def install(module, source):
        (tmp_path / f"{module}.py").write_text(textwrap.dedent(source))
        (info := tmp_path / f"{module}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[gpframe]\nsame = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)
        modules.append(module)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def test_names_are_found_in_any_case_with_their_settings():
    kernel = gp.get_kernel("miniard", {"split_points": [21, 36], "intercept": False})
    assert (type(kernel), kernel.num_params(), kernel.settings.intercept) == (gp.MiniARD, 4, False)
    assert gp.get_kernel("MATERN", {"matern_nu": 1.5}).name() == "Matern32"


def test_an_expression_builds_what_python_would():
    kernel = gp.get_kernel(" Scale(RBF(length_scale=10), 3) + periodic(period=2) * (2 * Linear(offset=-1))")
    assert repr(kernel) == repr(gp.Scale(gp.RBF(10), 3) + gp.Periodic(period=2) * (2 * gp.Linear(offset=-1)))


def test_settings_reach_the_kernels_that_take_them_and_lack_them():
    kernel = gp.get_kernel("Matern + Matern(0.5) + RBF", {"matern_nu": 1.5})
    assert kernel.name() == "((Matern32 + Matern12) + RBF)"


@pytest.mark.parametrize(
    ("expression", "settings", "message"),
    [
        ("Matren", None, "Did you mean 'Matern'.*Periodic"),
        ("RBF", {"lengthscale": 1}, "Did you mean 'length_scale'"),
        ("RBF +", None, "Cannot read"),
        ("RBF - Linear", None, "Cannot use"),
        ("RBF + 1", None, "Cannot use"),
        ("[0] * 99999999999", None, "Cannot use"),
        ("3", None, "names no kernel"),
        ("Scale()", None, "Scale takes kernels"),
        ("(" * 5000 + "RBF" + ")" * 5000, None, "Cannot read"),
        ("+".join(["RBF"] * 300), None, "at most 200"),
        ("RBF" + " " * 200_000, None, "at most 100,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_expression_is_explained(expression, settings, message):
    with pytest.raises(gp.InputError, match=message):
        gp.get_kernel(expression, settings)


def test_an_expression_is_never_run(tmp_path):
    with pytest.raises(gp.InputError):
        gp.get_kernel(f"RBF(open({str(tmp_path / 'made')!r}, 'w'))")
    assert not list(tmp_path.iterdir())


WORDS = "RBF Matern Scale MiniARD SumKernel ( ) ( ) + * , = - 1 2.5 1e999 [ ] 'a' None nu columns label ard . **"


@given(st.lists(st.lists(st.sampled_from([*WORDS.split(), "9" * 400]), max_size=9), min_size=30, max_size=30))
def test_any_text_gives_a_kernel_or_our_own_error(texts):
    for words in texts:
        with contextlib.suppress(gp.InputError):
            assert isinstance(gp.get_kernel(" ".join(words)), gp.Kernel)


def test_an_installed_plugin_fits_through_kernel_choice(install):
    install("first", PLUGIN.format(name="Heavy", power=1))
    assert {"Heavy", "RBF"} <= set(gp.list_kernels())
    model = gp.GPRegressor(kernel_choice="heavy").fit(*wave())
    assert model.predict([0.5]) == pytest.approx(np.sin(1), abs=0.1)


def test_a_notebook_kernel_registers_and_can_be_defined_again(install):
    install("first", PLUGIN.format(name="Gneiting", power=1))
    gp.register(Gneiting)
    assert gp.get_kernel("Gneiting", {"power": 1.0}).settings.power == 1.0
    again = gp.register(type("Gneiting", (Gneiting,), {"__module__": Gneiting.__module__}))
    assert type(gp.get_kernel("Gneiting")) is again


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "no_such_module"),
        ("import gpframe as gp\n@gp.hookimpl\ndef gpframe_kernels(): 1 / 0", "ZeroDivisionError"),
        ("def gpframe_kernels(): return []", "offers no kernel"),
        (PLUGIN.format(name="rbf", power=1), "built-in"),
    ],
)
def test_a_broken_plugin_is_named_and_stops_no_other(install, source, cause):
    install("broken", source)
    install("sound", PLUGIN.format(name="Heavy", power=1))
    with pytest.warns(gp.GPFrameWarning, match=f"broken.*{cause}"):
        assert gp.get_kernel("Heavy").name() == "Heavy"
    assert type(gp.get_kernel("rbf")) is gp.RBF
    with pytest.raises(gp.InputError, match=f"broken.*{cause}"):
        gp.get_kernel("Missing")


def test_two_plugins_with_one_name_are_chosen_between_by_provider(install):
    install("first", PLUGIN.format(name="Heavy", power=1))
    install("second", PLUGIN.format(name="Heavy", power=2))
    with pytest.raises(gp.PluginError, match=r"(?=.*'first\.Heavy')(?=.*'second\.Heavy')"):
        gp.get_kernel("Heavy")
    assert gp.get_kernel("second.Heavy").compute([0.0], [1.0]) == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("listed", "loaded"), [("second", {"Other"}), ("first, second", {"Heavy", "Other"}), ("", set())]
)
def test_a_variable_limits_which_plugins_load(install, monkeypatch, listed, loaded):
    install("first", PLUGIN.format(name="Heavy", power=1))
    install("second", PLUGIN.format(name="Other", power=2))
    monkeypatch.setenv("GPFRAME_PLUGINS", listed)
    assert {"Heavy", "Other", "RBF"} & set(gp.list_kernels()) == {*loaded, "RBF"}
