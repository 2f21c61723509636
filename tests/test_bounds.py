import configparser
import re
import tomllib

from support import ROOT


def test_every_lower_bound_is_the_version_that_tox_tests():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    required = [*project["dependencies"], *extras["arviz"], *extras["plot"]]
    tox = configparser.ConfigParser()
    tox.read(ROOT / "tox.ini", "utf-8")
    pinned = {line for line in tox["testenv:lowest"]["deps"].split() if "==" in line}
    assert {re.sub(r">=([^,]+).*", r"==\1", requirement) for requirement in required} == pinned
