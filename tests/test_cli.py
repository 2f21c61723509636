import io
import json

import numpy as np
import pandas as pd
import pytest
from support import run_python

import gpframe as gp
from gpframe.cli.main import main

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "day": pd.date_range("2021-01-01", periods=40).astype(str),
        "shop": RNG.choice(["a, b", "=1+1"], 40),
        "price": RNG.uniform(1, 3, 40).round(2),
    }
)
ROWS["sales"] = (np.sin(np.arange(40) / 4) - ROWS["price"] + (ROWS["shop"] == "=1+1")).round(3)
CLEAN = ROWS.to_csv(index=False)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, text=CLEAN):
        (tmp_path / "d.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return main(command.split()), *capsys.readouterr()

    return run


FIT = "fit d.csv --target sales --out m.gpf"


def test_fit_then_predict_equals_the_python_route(run, tmp_path):
    status, summary, _ = run(f"{FIT} --plot fit.png")
    assert (status, "length_scale[shop]" in summary, (tmp_path / "fit.png").read_bytes()[1:4]) == (0, True, b"PNG")
    found = pd.read_csv(io.StringIO(run("predict m.gpf d.csv")[1]))
    assert list(found) == [*ROWS, "mean", "std", "lower", "upper"]
    model = gp.GPRegressor().fit(ROWS.iloc[:, :3], ROWS["sales"])
    np.testing.assert_allclose(found.iloc[:, 4:].T, [*model.predict(ROWS, True), *model.predict_interval(ROWS)])
    assert set(found["shop"]) == {"a, b", "'=1+1"}
    np.testing.assert_array_equal(found["sales"], ROWS["sales"])


def test_classes_are_fitted_and_predicted(run):
    run("fit d.csv --target shop --likelihood classes --out m.gpf --plot p.svg")
    found = pd.read_csv(io.StringIO(run("predict m.gpf d.csv")[1]))
    assert (found["class"] == found["shop"]).mean() > 0.8
    np.testing.assert_allclose(found["p(a, b)"] + found["p(=1+1)"], 1)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n\r\n") + ",,,\n", ""),
        (ROWS.to_csv(sep="\t"), ""),
        (CLEAN.replace("sales", " SALES "), ""),
        (ROWS.to_csv(index=False, sep=";", decimal=","), "--decimal ,"),
        ("Report\n\n" + CLEAN, "--skip-rows 1"),
        (ROWS.assign(day=pd.to_datetime(ROWS["day"]).dt.strftime("%d/%m/%Y")).to_csv(), "--date-format %d/%m/%Y"),
        (CLEAN.encode("utf-16"), "--encoding utf-16"),
    ],
    ids=["windows", "tabs", "case", "decimal", "title", "dates", "utf-16"],
)
def test_a_file_saved_another_way_gives_the_same_fit_or_names_the_option(run, text, options):
    assert run(f"{FIT} {options}", text)[:2] == run(FIT)[:2]
    if options:
        status, _, message = run(FIT, text)
        assert (status, options.split()[0] in message) == (1, True)


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("fit d.csv --target sale --out m.gpf", CLEAN, "Did you mean 'sales'"),
        (FIT, CLEAN + "2021-03-01,x,,1\n", "line 42, column 'price'"),
        (FIT, CLEAN + "2021-03-01,x,cheap,1\n", "line 42, column 'price': 'cheap'"),
        (FIT, "", "needs a header"),
        (f"{FIT} --kernel Matren", CLEAN, "Did you mean 'Matern'"),
        ("fit d.csv --target sales --out d.csv", CLEAN, "different files"),
        ("fit d.csv --target sales --out no/m.gpf", CLEAN, "folder that exists"),
        ("fit none.csv --target sales --out m.gpf", CLEAN, "none.csv"),
        ("predict d.csv d.csv", CLEAN, "not a gpframe model"),
        ("check Nothing", CLEAN, "Unknown kernel"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_one_line_that_names_it(run, command, text, message):
    status, output, error = run(command, text)
    assert (status, output, error.count("\n"), message in error) == (1, "", 1, True)


def test_kernels_are_listed_described_and_checked(run):
    assert all(name in run("kernels")[1] for name in gp.list_kernels())
    head, _, schema = run("kernels miniard")[1].partition("Schema:")
    assert all(word in head for word in ("built-in", "length_scale", "features"))
    assert json.loads(schema)["required"] == ["split_points"]
    assert run("check MiniARD")[0] == 0


def test_help_does_not_import_torch():
    code = "import sys, contextlib, gpframe.cli.main as m\nwith contextlib.suppress(SystemExit): m.main(['--help'])\n"
    output = run_python(code + "print('torch' in sys.modules)")
    assert "predict" in output
    assert output.endswith("False\n")


@pytest.mark.filterwarnings("default::gpframe.GPFrameWarning")
def test_a_category_in_another_case_is_the_same_category(run):
    _, summary, message = run(FIT, CLEAN.replace("a, b", "A, B", 1))
    assert summary == run(FIT)[1]
    assert "'A, B' is read as 'a, b'" in message


def test_a_forecast_of_dates_is_drawn(run, tmp_path):
    assert run(f"{FIT} --columns day --plot fit.svg --forecast 30")[0] == 0
    assert "2021-03" in (tmp_path / "fit.svg").read_text()
