"""Kernels and plots for spatial data: Sphere, White and the map."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.metrics.pairwise import haversine_distances
from support import SOLVERS, rmse, table

import gpframe as gp
from gpframe.cli.main import main
from gpframe.testing import kernel_tests

test_conformance = kernel_tests(gp.Sphere(gp.Matern(1.5, [900.0, 3000.0])) + gp.Sphere(gp.Linear(1e-8)))

places = st.tuples(st.floats(-90, 90), st.floats(-720, 720))


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def pacific(n, seed=0):
    """Stations on both sides of the date line, and a smooth field with a little noise."""
    rng = np.random.default_rng(seed)
    lat, east = rng.uniform(10, 50, n), rng.uniform(150, 210, n)
    y = np.sin(east / 12) + np.cos(lat / 9) + 0.05 * rng.normal(size=n)
    return pd.DataFrame({"lon": (east + 180) % 360 - 180, "lat": lat}), y


def on_earth(base=None):
    return gp.Sphere(base or gp.Matern(), columns=["lat", "lon"])


@given(places, places)
def test_a_sphere_measures_the_chord_in_kilometres(a, b):
    chord = 2 * 6371.0088 * np.sin(haversine_distances(np.radians([a]), np.radians([b])) / 2)
    assert gp.Sphere(gp.Matern(0.5, 5000.0)).compute([a], [b]) == pytest.approx(np.exp(-chord / 5000), abs=1e-7)


@given(places, places, st.floats(-360, 360))
def test_with_ard_a_sphere_still_has_no_special_meridian(a, b, turn):
    kernel, turned = gp.Sphere(gp.RBF([2000.0, 9000.0])), np.add([a, b], [0, turn])
    assert kernel.compute(turned) == pytest.approx(kernel.compute([a, b]), abs=1e-9)


def test_at_the_equator_ard_is_north_south_and_east_west():
    found = gp.Sphere(gp.Matern(0.5, [100.0, 400.0])).compute([[0, 70]], [[0.1, 70], [0, 70.1]])
    assert found[0] == pytest.approx(np.exp(-11.1195 / np.array([100, 400])), rel=1e-5)


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_every_solver_predicts_across_the_date_line_and_saves(solver, tmp_path):
    (X, y), (X_new, y_new) = pacific(150), pacific(50, seed=1)
    text = "sphere(Matern(ard=True), columns=['lat', 'lon'])"
    model = gp.GPRegressor(text, solver=solver, inference="map").fit(X, y)
    assert rmse(model.predict(X_new), y_new) < 0.1
    assert all(500 < length < 20_000 for length in model.kernel_.base.length_scale)
    east, west = model.predict(pd.DataFrame({"lon": [180, -180], "lat": 30}))
    assert east == pytest.approx(west, abs=1e-9)
    model.save(tmp_path / "model.gpf")
    assert gp.load(tmp_path / "model.gpf").predict(X_new) == pytest.approx(model.predict(X_new))


def test_a_sphere_refuses_what_is_not_latitude_and_longitude():
    X, y = pacific(20)
    model = gp.GPRegressor(on_earth(), inference="map").fit(X, y)
    for call in (model.predict, lambda X: model.fit(X, y)):
        with pytest.raises(gp.InputError, match="row 3 of X has the latitude 90.5"):
            call(X.assign(lat=X.lat.mask(X.index == 3, 90.5)))
    with pytest.raises(gp.InputError, match=r"latitude first.*columns=\['lat', 'lon'\]"):
        gp.GPRegressor(gp.Sphere(gp.RBF())).fit(X, y)
    with pytest.raises(gp.InputError, match="two columns of numbers"):
        gp.GPRegressor(gp.Sphere(gp.RBF())).fit(X.assign(height=1.0), y)


@pytest.mark.parametrize("solver", [gp.Exact(), gp.Sparse(40), gp.Neighbors(38, 40)], ids=str)
def test_white_agrees_with_scikit_learn_on_distinct_rows(solver):
    (X, y), X_new = table(40, 2), table(9, 2, seed=1)[0]
    peer = GaussianProcessRegressor(kernels.RBF(1.3) + kernels.WhiteKernel(0.2), alpha=0.01, optimizer=None).fit(X, y)
    model = gp.GPRegressor(gp.RBF(1.3) + gp.White(0.2), solver=solver, mean="zero", noise_var=0.01, inference=None)
    found = model.fit(X, y).predict(X_new, return_std=True, latent=True)
    np.testing.assert_allclose(found, peer.predict(X_new, return_std=True), atol=1e-4)
    assert model.log_marginal_likelihood() == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-2)


@pytest.mark.parametrize("solver", ["exact", "neighbors"])
def test_repeats_tell_white_from_the_noise(solver):
    rng = np.random.default_rng(0)
    x = np.repeat(rng.uniform(-3, 3, 120), 3)
    y = np.sin(x) + np.repeat(0.5 * rng.normal(size=120), 3) + 0.1 * rng.normal(size=360)
    found = gp.GPRegressor("RBF + White", solver=solver, inference="map").fit(x[:, None], y).hyperparameters_
    assert [found["white.signal_var"], found["noise_var"]] == pytest.approx([0.25, 0.01], rel=0.3)


def cells(axes):
    """The centres of a panel's cells, and their values."""
    mesh = axes.collections[0]
    corners = np.asarray(mesh.get_coordinates())
    return ((corners[1:, 1:] + corners[:-1, :-1]) / 2).reshape(-1, 2), np.asarray(mesh.get_array()).ravel()


def test_a_map_shows_the_predictions_with_longitude_across_the_date_line():
    X, y = pacific(60)
    model = gp.GPRegressor(on_earth(), inference="map").fit(X[["lat", "lon"]], y)
    left, right = model.plot().axes[:2]
    (centres, mean), (_, std) = cells(left), cells(right)
    expected = model.predict(pd.DataFrame(centres, columns=["lon", "lat"]), return_std=True)
    np.testing.assert_allclose([mean, std], expected, atol=1e-8)
    assert (left.get_xlabel(), left.get_ylabel()) == ("lon", "lat")
    assert left.get_xlim() == pytest.approx((150, 210), abs=4)
    np.testing.assert_allclose(right.collections[1].get_offsets(), np.column_stack([X.lon % 360, X.lat]))


def test_a_map_of_a_wider_table_takes_the_columns_that_matter_or_those_named():
    X, y = table(60, 4)
    model = gp.GPRegressor(gp.Matern(ard=True), inference="map").fit(X, y)
    axes = model.plot("map").axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("column 0", "column 3")
    centres, mean = cells(model.plot("map", column=(3, 1)).axes[0])
    rows = np.tile(np.quantile(X, 0.5, axis=0, method="lower"), (len(centres), 1))
    rows[:, [3, 1]] = centres
    np.testing.assert_allclose(mean, model.predict(rows), atol=1e-8)
    for kind, column in [("map", 0), ("map", (0, -4)), ("fit", (0, 1))]:
        with pytest.raises(gp.InputError, match="two"):
            model.plot(kind, column=column)


def test_a_classifier_maps_its_labels():
    X, y = table(50, 2)
    model = gp.GPClassifier(inference="map").fit(X, np.where(y > 0, "wet", "dry"))
    centres, winner = cells(model.plot("map").axes[0])
    assert (model.classes_[winner.astype(int)] == model.predict(centres)).all()


def test_a_map_is_in_the_units_of_a_transformed_y():
    X, y = table(80, 2)
    model = gp.GPRegressor(gp.RBF(), likelihood=gp.Flexible(transform="log"), inference="map").fit(X, np.exp(y + 5))
    centres, mean = cells(model.plot().axes[0])
    truth = np.exp(np.sin(centres[:, 0]) + 0.5 * centres[:, 1] + 5)
    assert np.median(np.abs(mean / truth - 1)) < 0.1


def test_the_command_line_draws_a_map_for_two_inputs(tmp_path):
    X, y = pacific(40)
    X.assign(rain=y).to_csv(data := tmp_path / "rain.csv", index=False)
    files = ["--out", str(tmp_path / "model.gpf"), "--plot", str(tmp_path / "map.svg")]
    main(["fit", str(data), "--target", "rain", "--kernel", "Sphere(Matern, columns=['lat', 'lon'])", *files])
    assert "Predicted mean" in (tmp_path / "map.svg").read_text()
