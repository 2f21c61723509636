"""These install packages into the running environment, so only tox's ``packaging`` environment runs them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(os.environ.get("TOX_ENV_NAME") != "packaging", reason="needs a throwaway environment")

EVERYWHERE = """
import sys, warnings, numpy as np, gpframe as gp
assert not gp.__file__.startswith(sys.argv[1]), gp.__file__
warnings.simplefilter("ignore", gp.GPFrameWarning)
rng = np.random.default_rng(0)
x, bits = rng.uniform(0, 10, (110, 1)), rng.random((110, 12)) < 0.4
series, molecules = (x, np.sin(2 * x[:, 0])), (bits, bits[:, :3].sum(1))
letters = ["".join(rng.choice(list("ACGT"), 20)) for _ in range(110)]
strands = letters, np.array([text.count("AC") for text in letters])
for name, (X, truth), has_spectrum in [
    ("Gneiting", series, True), ("PoweredExponential", series, True), ("SpectralMixture(components=2)", series, True),
    ("ChangePoint", series, False), ("Tanimoto", molecules, False), ("Conv1dRBF(conv_width=2)", strands, True),
]:
    y = truth + 0.1 * rng.normal(size=110)
    for solver in ["exact", gp.Sparse(80), gp.Neighbors(12)] + [gp.Features(200)] * has_spectrum:
        for inference in ("map", gp.SVI(draws=8)):
            model = gp.GPRegressor(kernel_choice=name, solver=solver, inference=inference).fit(X[:90], y[:90])
            model.save("model.gpf")
            found = gp.load("model.gpf").predict(X[90:])
            assert np.array_equal(found, model.predict(X[90:])), (name, solver)
            assert np.std(found - truth[90:]) < 0.45 * truth.std(), (name, solver, inference)
            print(name, solver, "ok")
"""


def run(*words, cwd):
    done = subprocess.run([*map(str, words)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*words, cwd):
    return run(sys.executable, "-m", "pip", *words, cwd=cwd)


@pytest.fixture(scope="module", autouse=True)
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    pip("wheel", "--no-deps", ROOT, *ROOT.glob("plugins/gpframe-*"), cwd=folder)
    pip("install", *folder.glob("*.whl"), cwd=folder)
    pip("install", "--force-reinstall", "--no-deps", *folder.glob("*.whl"), cwd=folder)


def test_each_plugin_fits_under_every_solver_and_survives_saving(tmp_path):
    assert run(sys.executable, "-c", EVERYWHERE, ROOT / "gpframe", cwd=tmp_path).count("ok") == 44


def test_the_tutorial_leads_from_an_empty_folder_to_a_working_plugin(tmp_path):
    shutil.copytree(ROOT / "docs" / "tutorial", tmp_path, dirs_exist_ok=True)
    output = run("sh", "-e", "steps.sh", cwd=tmp_path)
    assert "gpframe_multiquadric" in output
    assert "ok      positive semi-definiteness" in output


def test_an_install_from_a_git_url_runs_the_main_job(tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for words in (["init", "-q"], ["add", "."], ["commit", "-q", "-m", "Snapshot"]):
        run("git", *identity, *words, cwd=repository)
    pip("install", "--force-reinstall", "--no-deps", f"git+{repository.as_uri()}", cwd=tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    command = "gpframe forecast examples/data/mauna_loa.csv --target co2 --steps 12 --plot mauna_loa.png"
    rows = re.findall(r"^2002\.\d+,([\d.]+),", run(*shlex.split(command), cwd=tmp_path), re.MULTILINE)
    # The observatory's mean for 2002, which the file ends before, was about 373 ppm.
    assert sum(map(float, rows)) / 12 == pytest.approx(373, abs=1.5)
    assert (tmp_path / "mauna_loa.png").stat().st_size > 10_000
