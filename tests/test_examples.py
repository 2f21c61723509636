import re
import shutil

import pytest
from support import ROOT, run_python

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_runs_and_reports(path, tmp_path):
    output = run_python("import runpy, sys; runpy.run_path(sys.argv[1])", path, cwd=tmp_path)
    assert re.search(r"\d\.\d", output)
    assert "nan" not in output.lower().split()


def test_the_readme_example_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL).group(1)
    shutil.copytree(ROOT / "examples" / "data", tmp_path / "examples" / "data")
    assert re.search(r"mean +std +lower +upper", run_python(code, cwd=tmp_path))
