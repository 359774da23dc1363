import re
from pkgutil import resolve_name

from tests.support import ROOT


def test_the_method_page_names_functions_that_exist():
    places = re.findall(r"`([\w.]+)` in `([\w/]+)\.py`", (ROOT / "docs/method.md").read_text())
    assert len(places) > 10
    for name, file in places:
        assert callable(resolve_name(f"{file.replace('/', '.')}:{name}"))
