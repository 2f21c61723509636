import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import run_python

import gpframe as gp
from gpframe.cli import spelling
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


def dated(spelling):
    return ROWS.assign(day=pd.to_datetime(ROWS["day"]).dt.strftime(spelling))


SAVED_OTHER_WAYS = {
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n\r\n") + ",,,\n",
    "tabs and row numbers": ROWS.to_csv(sep="\t"),
    "shuffled row numbers": ROWS.set_axis(RNG.permutation(40)).to_csv(),
    "case": CLEAN.replace("sales", " SALES "),
    "decimal commas": ROWS.to_csv(index=False, sep=";", decimal=","),
    "title": 'Sales,,,\n"Spring" report; by day, shop, price, and more, too\n\n' + CLEAN,
    "day first": dated("%d/%m/%Y").to_csv(index=False),
    "month first": dated("%m/%d/%Y %I:%M %p").to_csv(index=False),
    "month names": dated("%b %d, %Y").to_csv(index=False),
    "signs": ROWS.assign(price=ROWS["price"].map("${:.2f}".format), sales=ROWS["sales"].map("{}%".format)).to_csv(),
}


@pytest.mark.parametrize("way", SAVED_OTHER_WAYS)
def test_a_file_saved_another_way_gives_the_same_fit_and_predictions(run, way):
    results = []
    for text in (CLEAN, SAVED_OTHER_WAYS[way]):
        status, summary, _ = run(FIT, text)
        results.append((status, summary, list(predicted(run, text)["mean"])))
    assert results[0] == results[1]


def predicted(run, text, options=""):
    status, output, error = run(f"predict m.gpf d.csv {options}", text)
    assert status == 0, error
    return pd.read_csv(io.StringIO(output))


def training_rows(tmp_path):
    return gp.load(tmp_path / "m.gpf")._fitted.model.data.X.numpy()


@pytest.mark.parametrize(
    ("cells", "separator", "option", "values"),
    [
        (["980", "1.000", "3.110"], ";", "--thousands .", [980, 1000, 3110]),
        (["980", "1.000", "3.110"], "\t", "--decimal .", [980, 1, 3.11]),
        (["980", "1,120", "$2,500"], ",", "--thousands ,", [980, 1120, 2500]),
        (["1,120", "2,500", "-3,000"], ";", "--decimal ,", [1.12, 2.5, -3]),
        (["02/01/1970", "03/01/1970", "01/02/1970"], ",", "--date-format %d/%m/%Y", [1, 2, 31]),
        (["02/01/70", "03/01/70", "31/01/70"], ",", "--date-format %d/%m/%y", [1, 2, 30]),
    ],
)
def test_what_has_two_readings_needs_an_option_which_the_model_remembers(
    run, tmp_path, cells, separator, option, values
):
    text = pd.DataFrame({"x": cells, "sales": [1, 2, 4]}).to_csv(index=False, sep=separator)
    status, _, message = run(FIT, text)
    assert (status, option.split()[0] in message, "'x'" in message) == (1, True, True)
    assert run(f"{FIT} {option}", text)[0] == 0
    assert list(training_rows(tmp_path)[:, 0]) == values
    expected = predicted(run, text, option)["mean"]
    gp.load(tmp_path / "m.gpf").save(tmp_path / "m.gpf")
    assert list(predicted(run, text)["mean"]) == list(expected)


@pytest.mark.parametrize(
    ("text", "options", "values"),
    [
        ('x,sales\n"$1,120.00",1\n($5),2\n-$0.5,4\n', "", [1120, -5, -0.5]),
        ("x;sales\n1.120 €;1,5\n−5 €;2\n980 €;4\n", "", [1120, -5, 980]),
        ("x,sales\n980,1\n1.125,2\n3.110,4\n", "", [980, 1.125, 3.11]),
        ("x,sales\n1e-5,1\n2e-5,2\n3e-5,4\n", "", [1e-5, 2e-5, 3e-5]),
        ("x,sales\n1970Q1,1\n1970Q2,2\n1971Q1,4\n", "", [0, 90, 365]),
        ("x,sales\nMay 1970,1\nJun 1970,2\nJan 1971,4\n", "", [120, 151, 365]),
        ("x,sales\n19700102,1\n19700201,2\n19710101,4\n", "--date-format %Y%m%d", [1, 31, 365]),
        (",price,sales\n1970-01-02,5,1\n1970-01-03,6,2\n1970-02-01,5,4\n", "", [1, 2, 31]),
        (",sales\n1990,1\n1991,2\n1993,4\n", "", [1990, 1991, 1993]),
        ("x,sales\n<25,1\n25-34,2\n65+,4\n", "", [0, 1, 0]),
        ("x,sales\n1,1\n2,2\n3+,4\n", "--categories x", [1, 0, 0]),
    ],
)
def test_cells_are_read_as_what_they_mean(run, tmp_path, text, options, values):
    assert run(f"{FIT} {options}", text)[0] == 0
    assert list(training_rows(tmp_path)[:, 0]) == values


@given(
    st.decimals(-(10**9), 10**9, places=2),
    st.sampled_from([",.", ".,", " ,", "\u202f,", "'."]),
    st.sampled_from(["{}", "${}", "{} €", "{}%"]),
)
def test_a_formatted_number_is_read_back(value, marks, template):
    cell = template.format(f"{value:,}".translate(str.maketrans(",.", marks)))
    assert spelling.number(cell, spelling.proven_decimal([cell])) == (float(value), template.strip("{} "))


def test_a_remembered_style_yields_to_a_file_that_shows_another(run, tmp_path):
    rows = pd.DataFrame({"x": [1.125, 2.5, 4.0, 5.0], "city": ["Köln", "Ulm"] * 2, "sales": [1, 2, 4, 3]})
    german = rows.to_csv(index=False, sep=";", decimal=",").encode("cp1252")
    assert "--encoding" in run(FIT, german)[2]
    run(f"{FIT} --encoding cp1252 --decimal , --skip-rows 1", b"Bericht\n" + german)
    expected = gp.load(tmp_path / "m.gpf").predict(rows)[0]
    for text in (german, "x;city\n1,125;Köln", "x,city\n1.125,Köln"):
        assert predicted(run, text)["mean"][0] == pytest.approx(expected)
    assert "ambiguous" in run("predict m.gpf d.csv", "x\tcity\n1.125\tKöln")[2]


@pytest.mark.parametrize(
    ("trained", "asked", "message"),
    [("{}%", "0.02", "another unit"), ("${}", "€2", "another unit"), ("2020-01-0{}T09:00-05:00", "2020-01-02", "zone")],
)
def test_predict_refuses_another_unit_or_a_missing_zone(run, trained, asked, message):
    run(FIT, "x,sales\n" + "".join(f"{trained.format(row)},{row}\n" for row in (1, 2, 3)))
    assert len(predicted(run, f"x\n{trained.format(2)}")) == 1
    status, _, error = run("predict m.gpf d.csv", f"x\n{asked}")
    assert (status, message in error) == (1, True)


def test_what_is_left_out_is_said(run):
    error = run(FIT, "Report\n" + ROWS.to_csv())[2]
    assert "header is on line 2" in error
    assert "'Unnamed: 0'" in error


def test_a_model_of_an_array_takes_every_row_with_or_without_a_header(run, tmp_path):
    X = np.random.default_rng(0).normal(size=(8, 2))
    (model := gp.GPRegressor().fit(X, X.sum(1))).save(tmp_path / "m.gpf")
    frame = pd.DataFrame(X)
    bare = frame.to_csv(index=False, header=False)
    for text in (
        bare,
        "a,b\n" + bare,
        "Title\n\na,b\n" + bare,
        frame.to_csv(),
        bare.replace(",", ";").replace(".", ","),
    ):
        np.testing.assert_allclose(predicted(run, text)["mean"], model.predict(X))
    assert "could be a header or a row" in run("predict m.gpf d.csv", "0,1\n" + bare)[2]
    assert len(predicted(run, "0,1\n" + bare, "--skip-rows 1")) == 8
    assert "takes 2 columns" in run("predict m.gpf d.csv", frame.to_csv(header=False))[2]
    gp.GPRegressor().fit(frame, X.sum(1)).save(tmp_path / "m.gpf")
    assert "Unknown column '0'" in run("predict m.gpf d.csv", bare + "0,1\n2,3\n")[2]


def test_text_stays_text_and_headers_are_distinct(run):
    run(FIT, "mean,sales\n1,1\n2,2\n3,4\n")
    output = run("predict m.gpf d.csv", "mean,input_mean,-a\n-1,+1-555,-1+2\n+2,@a,-1e-3\n")[1]
    header, first, second = (line.split(",") for line in output.splitlines())
    assert header == ["input_input_mean", "input_mean", "'-a", "mean", "std", "lower", "upper"]
    assert (first[:3], second[:3]) == (["-1", "'+1-555", "'-1+2"], ["+2", "'@a", "-1e-3"])


def test_output_is_utf8_whatever_the_code_page(run, monkeypatch):
    run(FIT, "city,sales\nŁódź,1\nUlm,2\nŁódź,1.5\n")
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe := io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
        assert (main(["kernels"]), main(["predict", "m.gpf", "d.csv"])) == (0, 0)
    assert "Łódź".encode() in pipe.buffer.getvalue()


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("fit d.csv --target sale --out m.gpf", CLEAN, "Did you mean 'sales'"),
        (FIT, CLEAN + "2021-03-01,x,1,\n", "line 42, column 'sales'"),
        (FIT, CLEAN + "2021-03-01,x,cheap,1\n", "line 42, column 'price': 'cheap'"),
        (FIT, CLEAN + "1/3/2021,x,1,1\n", "line 42, column 'day'"),
        (FIT, CLEAN + "2021-03-01T00:00Z,x,1,1\n", "has no time zone"),
        (FIT, CLEAN + "2021-03-01,x,5%,1\n", "another unit"),
        (FIT, "shop,sales\na,1\nb,2\nTotal,3\n", "line 4, column 'shop': 'Total'"),
        (FIT, "x,sales\n<0.5,1\n0.7,2\n1.2,3\n", "line 2, column 'x'"),
        (f"{FIT} --decimal , --thousands ,", CLEAN, "different marks"),
        (FIT, "x,sales\nCHF 9.50,1\nCHF 12.00,2\n", "Remove any unit"),
        (FIT, ",x,sales\n30/12/20,1,1\n31/12/20,2,2\n", "--date-format"),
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


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("kernels scale", ["Parts", "base", "positive"]),
        ("likelihoods", ["gaussian", "student_t", "poisson"]),
        ("likelihoods StudentT", ["noise_var", "df"]),
        ("means", ["constant", "linear", "zero"]),
        ("solvers sparse", ["num_inducing=512", "lower bound"]),
    ],
)
def test_every_kind_is_listed_and_described(run, command, words):
    assert [word for word in words if word not in run(command)[1]] == []


@pytest.mark.parametrize(
    ("name", "kind"), [("poisson", "likelihood"), ("linear --kind mean", "mean"), ("sparse(num_inducing=64)", "solver")]
)
def test_every_kind_is_checked(run, name, kind):
    status, lines, note = run(f"check {name}")
    assert (status, lines.count("ok  ") >= 3, f"Checking the {kind}" in note) == (0, True, True)


def test_a_failed_check_sets_the_exit_status(run):
    status, lines, _ = run("check sparse(num_inducing=2)")
    assert (status, "FAILED  value" in lines) == (1, True)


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
