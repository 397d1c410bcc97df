"""The manual has every public name. Its examples run as doctests."""

import inspect
import re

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
