import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from support import METHODS, SOLVERS, Gneiting, run_python, table
from torch.distributions import constraints

import gpframe as gp
from gpframe.data import dataset as data
from gpframe.files import codec, container, migrations
from gpframe.plugins.registry import registry

STORED = Path(__file__).parent / "stored"
X, Y = table(100, 2)
pytestmark = pytest.mark.filterwarnings("ignore:The (chains|normal approximation)|.* draws diverged")

RELOAD = """
import sys, pathlib, numpy as np, gpframe as gp
folder = pathlib.Path(sys.argv[1])
for path in folder.glob("*.gpf"):
    np.save(path, gp.load(path).predict(np.load(folder / "X.npy"), return_std=True))
"""


def test_a_new_process_predicts_the_same_for_each_solver_and_method(tmp_path):
    models = [gp.GPRegressor(solver=solver, inference=method).fit(X, Y) for solver in SOLVERS for method in METHODS]
    models += [
        gp.GPRegressor(solver=s, likelihood="poisson", inference=METHODS[1]).fit(X, (3 * Y**2).round()) for s in SOLVERS
    ]
    models += [gp.GPRegressor(solver=gp.Features(300)).fit(X, Y), gp.GPRegressor(dtype="float32").fit(X, Y)]
    np.save(tmp_path / "X", queries := 3 * X[:9])
    for index, model in enumerate(models):
        model.save(tmp_path / f"{index}.gpf")
    run_python(RELOAD, tmp_path)
    for index, model in enumerate(models):
        np.testing.assert_array_equal(np.load(tmp_path / f"{index}.gpf.npy"), model.predict(queries, return_std=True))


def test_a_file_holds_everything(tmp_path, device):
    rows = pd.DataFrame(
        {"x": X[:, 0], "day": pd.date_range("2020", periods=100), "kind": np.where(X[:, 1] > 0, "a", "b")}
    )
    priors = {
        "near.length_scale": dist.Gamma(torch.tensor([2.0, 3.0]), 1.0).to_event(1),
        "noise_var": torch.distributions.TransformedDistribution(
            dist.StudentT(4.0, -2.0), [dist.transforms.ExpTransform()]
        ),
    }
    kernel = gp.Matern(1.5, ard=True, columns=["x", "kind"], label="near") + gp.RBF(30, columns="day")
    model = gp.GPRegressor(kernel, priors=priors, fixed=["rbf.length_scale"], inference=METHODS[3], device=device).fit(
        rows, Y
    )
    model.save(tmp_path / "model.gpf")
    loaded = gp.load(tmp_path / "model.gpf", device)
    assert loaded.summary() == model.summary()
    np.testing.assert_equal(loaded.samples_, model.samples_)
    np.testing.assert_array_equal(loaded.loo().mean, model.loo().mean)
    np.testing.assert_equal(clone(loaded).fit(rows, Y).hyperparameters_, model.hyperparameters_)
    np.testing.assert_allclose(gp.load(tmp_path / "model.gpf").predict(rows), model.predict(rows))


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "yes", "maybe"]),
        np.array([7, -1, 3]),
        np.array([True, False, True]),
        pd.cut([1, 5, 9], [0, 2.5, 6, np.inf]),
        pd.cut(pd.date_range("2020", periods=3), 3),
        pd.period_range("2020Q1", periods=3, freq="Q-MAR"),
        pd.to_timedelta([1, 2, 3], "D"),
        pd.date_range("2020", periods=3, tz="Asia/Tokyo"),
    ],
)
def test_a_classifier_keeps_its_labels(labels, tmp_path):
    model = gp.GPClassifier(gp.RBF()).fit(X[:40], labels[np.digitize(Y[:40], [-0.5, 0.5])])
    model.save(tmp_path / "model.gpf")
    loaded = gp.load(tmp_path / "model.gpf")
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X), strict=True)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_updated_and_streamed_models_reload(solver, streamed, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "_SAMPLE_ROWS", 50)
    np.save(tmp_path / "X", X[:90])
    model = gp.GPRegressor(solver=solver, inference=METHODS[2]).fit(tmp_path / "X.npy" if streamed else X[:90], Y[:90])
    model.update(X[90:], Y[90:]).save(tmp_path / "model.gpf")
    (tmp_path / "X.npy").unlink()
    loaded = gp.load(tmp_path / "model.gpf")
    np.testing.assert_allclose(loaded.predict(X, True), model.predict(X, True), atol=1e-9)
    assert loaded.log_marginal_likelihood() == pytest.approx(model.log_marginal_likelihood())


@pytest.mark.parametrize("name", ["exact", "features", "sparse", "neighbors", "classifier"])
def test_format_1_files_keep_opening(name):
    """These files are never regenerated. A new format adds its own beside them."""
    expected = json.loads((STORED / "format-1.json").read_text())
    model, rows = gp.load(STORED / f"format-1-{name}.gpf"), pd.DataFrame(expected["rows"])
    found = model.predict_proba(rows) if name == "classifier" else model.predict(rows, return_std=True)
    np.testing.assert_allclose(found, expected[name], rtol=1e-7, atol=1e-9)


class Tilted(gp.InputWarp):
    centre = gp.Hyper(0.0, "location")
    weights = gp.Hyper([[1.0], [0.5]], constraint=constraints.real)

    def transform(self, X):
        return (X - self.centre).tanh() @ self.weights


class Fading(gp.Mean):
    rate = gp.Hyper(0.5, constraint=constraints.unit_interval)

    def basis(self, X):
        return (-self.rate * X[..., :1]).exp()


class Skewed(gp.Likelihood):
    scale = gp.Hyper(0.5)

    def distribution(self, f):
        return torch.distributions.LogNormal(f, self.scale)


@pytest.mark.parametrize("name", ["exact", "features", "sparse", "neighbors", "classifier", "plugins"])
def test_format_2_files_keep_opening(name):
    expected = json.loads((STORED / "format-2.json").read_text())
    with registry.knowing([Tilted, Fading, Skewed]):
        model = gp.load(STORED / f"format-2-{name}.gpf")
    found = model.predict_proba(expected["rows"]) if name == "classifier" else model.predict(expected["rows"], True)
    np.testing.assert_allclose(found, expected[name], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("name", ["table", "censored", "counts", "series", "state_space", "neighbors"])
def test_format_3_files_keep_opening(name):
    expected, model = json.loads((STORED / "format-3.json").read_text()), gp.load(STORED / f"format-3-{name}.gpf")
    rows = pd.DataFrame(expected["rows"]).assign(when=pd.to_datetime(expected["rows"]["when"]))[model.feature_names_in_]
    np.testing.assert_allclose([*model.predict(rows, True), *model.predict_interval(rows)], expected[name], rtol=1e-6)


@pytest.mark.parametrize("name", ["outputs", "kronecker", "slopes", "factor", "sequences"])
def test_format_4_files_keep_opening(name):
    expected, model = json.loads((STORED / "format-4.json").read_text()), gp.load(STORED / f"format-4-{name}.gpf")
    rows = expected["strands"] if name == "sequences" else pd.DataFrame(expected["rows"])
    np.testing.assert_allclose(model.predict(rows, True), expected[name], rtol=1e-6)


def test_features_that_were_saved_without_a_guard_for_rare_rows_predict_as_they_did(tmp_path):
    expected = json.loads((STORED / "format-4.json").read_text())
    gp.load(STORED / "format-4-features.gpf").save(tmp_path / "again.gpf")
    found = gp.load(tmp_path / "again.gpf").predict(pd.DataFrame(expected["rows"])[["x"]], True)
    np.testing.assert_allclose(found, expected["features"], rtol=1e-6)


@pytest.mark.parametrize("name", ["features", "classifier"])
def test_a_format_1_file_is_saved_again_in_the_current_format(name, tmp_path):
    rows = pd.DataFrame(json.loads((STORED / "format-1.json").read_text())["rows"])
    (old := gp.load(STORED / f"format-1-{name}.gpf")).save(tmp_path / "new.gpf")
    assert b'"gpframe_format":"4"' in (tmp_path / "new.gpf").read_bytes()
    new = gp.load(tmp_path / "new.gpf")
    np.testing.assert_array_equal(new.predict(rows), old.predict(rows))
    assert (new.summary(), new.solver) == (old.summary(), old.solver)


def test_a_likelihood_among_format_1s_arguments_is_migrated():
    with safetensors.safe_open(STORED / "format-1-exact.gpf", "pt") as file:
        header = json.loads(file.metadata()["header"])
    header["arguments"] = ["dict", [["likelihood", ["StudentT", ["dict", [["df", 7.5]]]]]]]
    found = codec.decode(migrations.upgraded(header, 1)["arguments"])["likelihood"]
    assert (type(found), found.df) == (gp.StudentT, 7.5)


def test_more_weights_than_a_typed_expression_holds_survive_saving(tmp_path):
    class Wide(gp.InputWarp):
        weights = gp.Hyper(np.ones((2, 1)), constraint=constraints.real)

        def transform(self, X):
            return (X @ self.weights).tanh().unflatten(-1, (2, -1)).mean(-1)

    kernel = Wide(gp.RBF(), np.random.default_rng(0).normal(size=(2, 3000)))
    assert len(repr(kernel)) > 100_000
    (model := gp.GPRegressor(kernel, inference=None).fit(X[:20], Y[:20])).save(tmp_path / "model.gpf")
    with registry.knowing([Wide]):
        loaded = gp.load(tmp_path / "model.gpf")
    np.testing.assert_array_equal(loaded.kernel.weights, kernel.weights)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.sampled_from(["flip", "cut", "insert"]))
def test_a_damaged_file_gives_our_own_error(tmp_path_factory, where, byte, damage):
    whole = (STORED / "format-1-exact.gpf").read_bytes()
    at = int(where * len(whole))
    tails = {"flip": bytes([whole[at] ^ byte]) + whole[at + 1 :], "cut": b"", "insert": bytes([byte]) + whole[at:]}
    (path := tmp_path_factory.mktemp("damage") / "broken.gpf").write_bytes(whole[:at] + tails[damage])
    with pytest.raises(gp.ModelFileError, match="broken.gpf.*(damaged|newer)"):
        gp.load(path)


def test_a_newer_format_and_a_missing_file_are_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT", 99)
        gp.GPRegressor().fit(X, Y).save(tmp_path / "new.gpf")
    with pytest.raises(gp.ModelFileError, match="new.gpf.*99, is newer"):
        gp.load(tmp_path / "new.gpf")
    with pytest.raises(gp.ModelFileError, match="none.gpf.*no such file"):
        gp.load(tmp_path / "none.gpf")


def test_a_missing_or_changed_plugin_is_named(tmp_path):
    mine = type("Mine", (Gneiting,), {})
    gp.GPRegressor(mine()).fit(X, Y).save(tmp_path / "model.gpf")
    with pytest.raises(gp.ModelFileError, match="model.gpf.*'Mine'.*Install the plugin"):
        gp.load(tmp_path / "model.gpf")
    changed = type("Mine", (Gneiting,), {"profile": lambda self, r2: 1 / (1 + r2)})
    with registry.knowing([changed]), pytest.raises(gp.ModelFileError, match="no longer gives"):
        gp.load(tmp_path / "model.gpf")


KILLED = """
import os, sys, gpframe as gp
model = gp.load(sys.argv[1])
os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
model.save(sys.argv[2])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_killed_save_leaves_the_old_file_whole_and_the_next_one_tidies_up(tmp_path):
    (path := tmp_path / "model.gpf").write_bytes(before := (STORED / "format-1-sparse.gpf").read_bytes())
    assert subprocess.run([sys.executable, "-c", KILLED, STORED / "format-1-exact.gpf", path]).returncode == -9
    assert path.read_bytes() == before
    assert len(list(tmp_path.iterdir())) == 2
    gp.load(path).save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_save_leaves_another_running_save_alone(tmp_path, monkeypatch):
    model = gp.load(STORED / "format-1-exact.gpf")

    def save_meanwhile(descriptor):
        monkeypatch.undo()
        model.save(tmp_path / "second.gpf")

    monkeypatch.setattr(os, "fsync", save_meanwhile)
    model.save(tmp_path / "first.gpf")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first.gpf", "second.gpf"]


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    for path in (pipe, link, tmp_path):
        with pytest.raises(gp.ModelFileError, match="not a regular file"):
            gp.load(STORED / "format-1-exact.gpf").save(path)
    assert pipe.is_fifo()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_need_not_be_utf8(tmp_path):
    (model := gp.load(STORED / "format-1-exact.gpf")).save(path := tmp_path / os.fsdecode(b"caf\xe9.gpf"))
    assert gp.load(path).summary() == model.summary()
