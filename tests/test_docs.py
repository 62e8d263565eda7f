"""Every Python snippet in the docs runs, unless the line above it is ``<!-- not run -->``."""

import doctest
import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pymc as pm
import pytest

import pymc_mhext as mh
from pymc_mhext import stats

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.M | re.S)
SAMPLE = pm.sample


@pytest.fixture(autouse=True)
def as_a_reader_would(tmp_path, monkeypatch):
    def sample(*args, **options):
        assert options["cores"] == 1  # In a script, worker processes need a `__main__` guard.
        return SAMPLE(*args, **{"random_seed": 1} | options | {"progressbar": False})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pm, "sample", sample)
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_links_lead_somewhere(page):
    text, names = page.read_text(), {"__name__": "__main__"}
    for snippet in SNIPPET.finditer(text) if page.name != "recipes.md" else ():  # test_recipes.py
        # The blank lines make a traceback give the line in the page.
        code = "\n" * text.count("\n", 0, snippet.start(1)) + snippet[1]
        exec(compile(code, page, "exec"), names)
    for link in re.findall(r"\]\((?!\w+:)([^)#\s]+\.\w+)[#)]", text):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("name", mh.__all__)
def test_docstring_examples(name):
    docstring = inspect.getdoc(getattr(mh, name))
    examples = doctest.DocTestParser().get_doctest(docstring, {"pm": pm, "mh": mh}, name, None, 0)
    results = doctest.DocTestRunner().run(examples)
    assert results.attempted
    assert not results.failed


def test_the_reference_is_complete():
    reference = (ROOT / "docs" / "reference.md").read_text()
    public = [getattr(mh, name) for name in mh.__all__]
    signatures = [*public, mh.RandomWalkMH.__base__.__init__]
    keywords = {name for item in signatures for name in inspect.signature(item).parameters}
    enums = [stats.Kind, stats.Reason, stats.Column, stats.Tally, stats.Weight, stats.Evidence]
    enums += [stats.Stillness, stats.Warmup, stats.Unsettled]
    codes = {member.name.lower() for enum in enums for member in enum}
    wanted = {*mh.__all__, *keywords, *codes} - {"self", "options", "variables", "unknown"}
    assert wanted - set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", reference)))) == set()
