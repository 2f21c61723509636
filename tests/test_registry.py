import contextlib
import re
import sys
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, Gneiting, run_python, wave

import gpframe as gp
from gpframe.cli.main import main
from gpframe.plugins.expressions import resolve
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

# One name for all four kinds, since each kind has names of its own.
EVERY_KIND = """
    import gpframe as gp

    def named(base, **body):
        return [type("Own_Name", (base,), {"__module__": __name__, **body})]

    KERNELS = named(gp.Cauchy)
    LIKELIHOODS = named(gp.StudentT)
    MEANS = named(gp.Mean, basis=lambda self, X: X.sin())
    SOLVERS = named(gp.Sparse)

    gpframe_kernels = gp.hookimpl(lambda: KERNELS)
    gpframe_likelihoods = gp.hookimpl(lambda: LIKELIHOODS)
    gpframe_means = gp.hookimpl(lambda: MEANS)
    gpframe_solvers = gp.hookimpl(lambda: SOLVERS)
"""
KINDS = ["kernel", "likelihood", "mean", "solver"]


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
        (PLUGIN.format(name="Odd", power=1).replace("kernels", "means"), "belongs in gpframe_kernels"),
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


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("likelihood", "student_t", gp.StudentT()),
        ("likelihood", "StudentT(df=3)", gp.StudentT(3)),
        ("mean", "LINEAR", gp.LinearMean()),
        ("mean", "gp.ZeroMean()", gp.ZeroMean()),
        ("solver", "sparse(num_inducing=64)", gp.Sparse(64)),
        ("solver", "Neighbors(10, num_predict=None)", gp.Neighbors(10)),
    ],
)
def test_a_built_in_of_any_kind_is_built_without_loading_a_plugin(install, kind, text, expected):
    install("first", PLUGIN.format(name="Heavy", power=1))
    assert repr(resolve(kind, text)) == repr(expected)
    assert "first" not in sys.modules


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "spars"}, "Unknown solver 'spars'. Did you mean 'sparse'"),
        ({"solver": "sparse(points=3)"}, "points"),
        ({"solver": "sparse + exact"}, "Cannot use"),
        ({"solver": gp.Sparse}, r"Write Sparse\(\)"),
        ({"likelihood": "RBF"}, "Unknown likelihood 'RBF'.*poisson"),
        ({"likelihood": "student_t(df=-1)"}, "invalid df=-1"),
        ({"likelihood": "logistic"}, "GPClassifier"),
        ({"mean": gp.RBF()}, "mean must be a gpframe mean"),
    ],
    ids=str,
)
def test_a_bad_choice_of_any_kind_is_explained(options, message):
    with pytest.raises(gp.InputError, match=message):
        gp.GPRegressor(**options).fit(*wave(20))


def test_columns_in_the_settings_are_not_chosen_twice():
    kernel = gp.get_kernel("Scale(RBF)", {"columns": [1]})
    assert kernel.compute([[0.0, 0.0]], [[9.0, 1.0]]) == pytest.approx(np.exp(-0.5))


def test_a_plugin_of_every_kind_works_through_the_command_line_and_the_file(install, tmp_path, capsys):
    install("mixed", EVERY_KIND)
    x, y = wave(40)
    np.savetxt(data := tmp_path / "d.csv", np.column_stack([x, y]), delimiter=",", header="x,y", comments="")
    choices = ["--kernel=ownname", "--likelihood=OwnName(df=5)", "--mean=own_name", "--solver=OWNNAME(20)"]
    assert main(["fit", str(data), "--target=y", f"--out={tmp_path / 'm.gpf'}", *choices]) == 0
    loaded = gp.load(tmp_path / "m.gpf")
    assert (type(loaded.solver_), loaded.solver_.num_inducing) == (sys.modules["mixed"].SOLVERS[0], 20)
    np.testing.assert_allclose(loaded.predict(x), np.sin(2 * x[:, 0]), atol=0.25)
    for kind in KINDS:
        capsys.readouterr()
        assert main([f"{kind}s"]) == 0
        assert re.search("(?i)own_name +mixed", capsys.readouterr().out)


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_or_contested_name_in_a_file_is_explained(install, kind, tmp_path, monkeypatch):
    install("mixed", EVERY_KIND)
    gp.GPRegressor(**{kind: "OwnName"}, inference=None).fit(*wave(20)).save(path := tmp_path / "m.gpf")
    install("rival", EVERY_KIND)
    monkeypatch.setattr(registry, "__dict__", vars(Registry()))
    with pytest.raises(gp.ModelFileError, match=f"m.gpf.*More than one plugin offers the {kind}"):
        gp.load(path)
    monkeypatch.setattr(registry, "__dict__", vars(Registry()))
    monkeypatch.setenv("GPFRAME_PLUGINS", "")
    with pytest.raises(gp.ModelFileError, match=f"(?i)m.gpf.*Unknown {kind} 'own_name'.*Install the plugin"):
        gp.load(path)


@pytest.mark.parametrize(
    ("kind", "base"), list(zip(KINDS, [gp.RBF, gp.StudentT, gp.LinearMean, gp.Sparse], strict=True))
)
def test_a_class_with_a_built_ins_name_is_neither_registered_nor_saved(kind, base, tmp_path):
    twin = type(base.__name__, (base,), {"__module__": __name__})
    with pytest.raises(gp.PluginError, match=f"name of a built-in {kind}"):
        gp.register(twin)
    with pytest.raises(gp.ModelFileError, match=f"another {kind}'s name"):
        gp.GPRegressor(**{kind: twin()}, inference=None).fit(*wave(20)).save(tmp_path / "m.gpf")


def from_the_manual(name):
    blocks = re.findall(r"(?s)testcode::\n\n(.*?)\n(?=\n\S)", (ROOT / "docs/plugins.rst").read_text("utf-8"))
    return textwrap.dedent(next(block for block in blocks if f"class {name}(" in block)) + "\n"


FIT_AND_SAVE = """
import os, sys, numpy as np
os.chdir(sys.argv[1])
rng = np.random.default_rng(0)
t, X = rng.uniform(-10, 2, (150, 1)), rng.normal(size=(150, 2))
for name, expression, rows, truth in [
    ("Change", "Change(RBF, RBF)", t, np.where(t < -3, np.sin(t / 2), 1 + np.sin(5 * t))[:, 0]),
    ("Projection", "Projection(RBF, [[1], [-0.1]])", X, np.sin(X @ [1, -1.5])),
]:
    gp.testing.check(name)
    model = gp.GPRegressor(kernel_choice=expression).fit(rows[:120], truth[:120] + rng.normal(0, 0.05, 120))
    model.save(name)
    np.savez(name, rows=rows[120:], truth=truth[120:], predicted=model.predict(rows[120:], True))
"""
RELOAD = """
import os, sys, numpy as np
os.chdir(sys.argv[1])
for name in ("Change", "Projection"):
    np.save(name, gp.load(name).predict(np.load(f"{name}.npz")["rows"], True))
print(gp.load("Change").kernel_.location)
"""


def test_the_manuals_plugins_pass_the_kit_fit_predict_and_reload_in_a_new_process(tmp_path):
    assert all(from_the_manual(name).count("\n") <= 15 for name in ("Change", "Projection", "Network"))
    plugins = from_the_manual("Change") + from_the_manual("Projection")
    run_python(plugins + FIT_AND_SAVE, tmp_path)
    assert float(run_python(plugins + RELOAD, tmp_path)) == pytest.approx(-3, abs=0.2)
    for name in ("Change", "Projection"):
        before = np.load(tmp_path / f"{name}.npz")
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), before["predicted"])
        assert np.median(np.abs(before["predicted"][0] - before["truth"])) < 0.05


def test_a_plugin_may_take_a_newer_built_ins_name_and_files_tell_them_apart(tmp_path, monkeypatch):
    class Trend(gp.RBF):
        pass

    X = np.linspace(0, 5, 20)[:, None]
    built_in = gp.GPRegressor("RBF + Trend").fit(X, X[:, 0] ** 2)
    built_in.save(tmp_path / "built-in.gpf")
    monkeypatch.setattr(registry, "_entries", {key: dict(offers) for key, offers in registry._entries.items()})
    gp.register(Trend)
    gp.GPRegressor("Trend").fit(X, np.sin(X[:, 0])).save(tmp_path / "plugin.gpf")
    assert type(gp.load(tmp_path / "plugin.gpf").kernel_) is Trend
    assert type(gp.load(tmp_path / "built-in.gpf").kernel_.b) is type(gp.get_kernel("gpframe.Trend")) is gp.Trend
