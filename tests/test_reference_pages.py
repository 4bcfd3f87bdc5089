"""The pages that `make golden` writes from the code."""

import api_reference
import command_reference
import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("name", "writer"), [("commands.md", command_reference), ("python-api.md", api_reference)]
)
def test_the_page_is_current(name, writer, request):
    page = ROOT / "docs" / name
    if request.config.getoption("--update-golden"):
        page.write_text(writer.rewritten(page.read_text()))
    assert page.read_text() == writer.rewritten(page.read_text())
