"""The manual's figures against the results that `make bench` saved."""

import importlib
import json
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture
def manual(tmp_path, monkeypatch):
    """benchmarks/manual.py, working on copies."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("manual")
    monkeypatch.setattr(module, "DOCS", shutil.copytree(module.DOCS, tmp_path / "docs"))
    monkeypatch.setattr(module, "RESULTS", Path(shutil.copy(module.RESULTS, tmp_path)))
    return module


def pages(folder):
    return {path.name: path.read_text("utf-8") for path in folder.glob("*.md")}


def test_the_pages_show_the_saved_results(manual):
    manual.rewrite()
    assert pages(manual.DOCS) == pages(ROOT / "docs")


def test_a_new_result_replaces_its_own_table_alone(manual):
    before = json.loads(manual.RESULTS.read_text())
    rows = {"bee": 0.5, "peer": 2.0}
    manual.publish("startup", {"machine": "an abacus", "peer": "a slide rule", "rows": rows})
    after = json.loads(manual.RESULTS.read_text())
    assert [name for name in before if before[name] != after[name]] == ["startup"]
    old, new = (pages(docs)["performance.md"].splitlines() for docs in (ROOT / "docs", manual.DOCS))
    caption, figures = (now for was, now in zip(old, new, strict=True) if was != now)
    assert "an abacus" in caption and "0.25x" in figures
