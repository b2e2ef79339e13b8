"""The manual against the product: its matrix, links, snippets and commands."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bee_core.cli.arguments import Arguments
from bee_core.cli.main import main
from bee_core.plugins.matrix import feature_matrix
from bee_core.plugins.registry import Registry

ROOT = Path(__file__).resolve().parent.parent
PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "docs/*.md", "plugins/*/README.md", "plugins/*/drafters/*.md")
    for path in ROOT.glob(pattern)
)
TUTORIAL = "docs/plugins.md"  # Its commands need the plugins that it builds.
WITH_SNIPPETS = ["README.md", "docs/python.md", TUTORIAL, "docs/testing.md"]
FILE_NAME = re.compile(r"# (\S+/\S+)\n")  # A block that begins so is part of that file.
# A line with one of these needs a download, a GPU or a projector, or runs for long.
BEYOND_A_TINY_MODEL = {"-hf", "--backend", "--mmproj", "bench", "doctor", "serve", "train"}


def blocks(page, language=r"\w+"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    lines = [line.partition(" > ")[0] for line in lines]  # The rest is the shell's business.
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def bee_commands(pages):
    lines = [words for page in pages if page != TUTORIAL for words in commands(page)]
    return [words[1:] for words in lines if Path(words[0]).name == "bee"]


@pytest.fixture
def provide(tmp_path, monkeypatch, tiny, random_dflash):
    """provide(words) makes each file that they name, in a new working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMA_ARG_MAX_TOKENS", "8")  # A tiny model never ends its reply.

    def provide(words):
        for path in (Path(word) for word in words if word.endswith((".gguf", ".txt"))):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".txt":
                path.write_text("Once upon a time. " * 150)
            elif re.search("draft|dflash", str(path), re.I):
                shutil.copy(random_dflash("qwen3"), path)
            else:
                shutil.copy(tiny("qwen3"), path)

    return provide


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
    for page in (ROOT / name for name in PAGES):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                slugs = [
                    re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings
                ]
                assert anchor in slugs, f"{page.name} links to {path}#{anchor}"


@pytest.mark.parametrize(
    "snippet",
    [
        pytest.param(block, id=f"{page}-{number}")
        for page in WITH_SNIPPETS
        for number, block in enumerate(blocks(page, "python"))
        if not FILE_NAME.match(block)
    ],
)
def test_a_snippet_runs(snippet, provide):
    provide(re.findall(r'"(\w+\.gguf)"', snippet))
    exec(snippet, {})


@pytest.mark.parametrize("words", bee_commands(PAGES), ids=" ".join)
def test_a_command_has_only_flags_that_exist(words, provide):
    registry = Registry.discover()
    command = registry.commands.get(" ".join(words[:2])) or registry.commands[words[0]]
    provide(words)
    Arguments(registry, command).parse(words[len(command.name.split()) :], {})


@pytest.mark.parametrize(
    "words",
    [
        words
        for words in bee_commands(page for page in PAGES if page.endswith("README.md"))
        if not BEYOND_A_TINY_MODEL & set(words)
    ],
    ids=" ".join,
)
def test_a_readmes_command_runs(words, provide, monkeypatch, capsys):
    provide(words)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    assert main(words) == 0
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES)
def test_no_install_command_sends_pip_to_an_index_for_bee(page):
    """None of Bee's names is in an index, and every plugin requires bee-core."""
    has_core = False
    for line in re.findall(r"pip install ([^`\n]*)", (ROOT / page).read_text()):
        words = shlex.split(line, comments=True)
        assert not any(re.match("bee[-_]", word) for word in words), line
        has_core = has_core or "." in words
        assert has_core or not any(word.startswith("./plugins") for word in words), line


@pytest.mark.slow
def test_plugins_are_written_from_their_page_alone(provide):
    for block in blocks(TUTORIAL):
        if named := FILE_NAME.match(block):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            with Path(named[1]).open("a") as file:
                file.write(block)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("build"))
    # The plugins go to a folder of their own, and this environment stays as it is.
    variables = os.environ | {"PIP_TARGET": "site", "PIP_NO_DEPS": "1", "PYTHONPATH": "site"}
    printed = ""
    for program, *words in commands(TUTORIAL):
        provide(words)
        command = [sys.executable, "-m", "bee_core" if program == "bee" else program, *words]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        printed += done.stdout + done.stderr
    assert len(re.findall(r"= \d+ passed in", printed)) == 3
    assert "slowly" not in printed  # The kernels ran, and not the reference in their place.
