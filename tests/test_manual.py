"""The manual has every public name. Its examples run as doctests, or quote `examples/`."""

import inspect
import re

import pytest

import jsegment
from tests.support import ROOT


def test_the_api_page_has_every_public_name():
    public = {
        name
        for name, value in vars(jsegment).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    listed = re.findall(r"^::: jsegment\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert public | {"ops"} == set(jsegment.__all__) == set(listed)


def test_every_public_name_has_an_example():
    assert [name for name in jsegment.__all__ if ">>>" not in getattr(jsegment, name).__doc__] == []


def test_the_readme_links_to_files_that_exist():
    links = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text("utf-8"))
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []


def test_the_readme_repeats_only_figures_that_a_benchmark_wrote():
    readme, results = (
        (ROOT / x).read_text("utf-8") for x in ("README.md", "docs/results-models.md")
    )
    lines = [x for x in readme.splitlines() if re.search(r"\d(×| ms| MB|%)", x)]
    assert lines
    assert {*re.findall(r"\d[\d.,]*", "\n".join(lines))} <= {*re.findall(r"\d[\d.,]*", results)}


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/how-to/*.md")), ids=lambda page: page.name)
def test_the_python_blocks_of_a_how_to_are_whole_definitions_from_the_examples(page):
    # Two blank lines end a definition, so a block cannot miss lines that were added at its end.
    examples = "\n\n".join(path.read_text("utf-8") for path in ROOT.glob("examples/*.py"))
    blocks = re.findall(r"^```python\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S)
    assert [block for block in blocks if f"\n\n{block}\n\n" not in f"{examples}\n\n"] == []
