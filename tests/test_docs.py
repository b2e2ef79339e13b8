"""The manual against the product: the README's matrix, and the links between pages."""

import re
from pathlib import Path

from bee_core.plugins.matrix import feature_matrix
from bee_core.plugins.registry import Registry

ROOT = Path(__file__).resolve().parent.parent


def test_the_readmes_matrix_is_the_registrys():
    table = re.search(r"^\| Feature .*?\n\n", (ROOT / "README.md").read_text(), re.M | re.S)[0]
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in table.split("\n")[:-2]
    )
    backends = [name.lower() for name in header[1:]]
    stated = {}
    for label, *cells in rows:
        kind, _, names = label.rpartition(": ")
        for name in names.split(", "):
            stated[f"{kind} {name}".strip()] = dict(zip(backends, cells, strict=True))
    assert stated == feature_matrix(Registry.discover())


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                slugs = [
                    re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings
                ]
                assert anchor in slugs, f"{page.name} links to {path}#{anchor}"
