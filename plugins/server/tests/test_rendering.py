"""The chat page's Markdown, as the server renders it."""

import random

import pytest
from bee_server.rendering.source import Source
from bee_server.rendering.streaming import LONG_BLOCK, render_growing
from bee_server.rendering.tree import render

PROGRAM = "".join(f"def f{n}(x):\n    return x + {n}  # add\n\n" for n in range(120))
LONG = {
    "paragraphs": "Bees **dance** to tell where `nectar` is.\nThey do.\n\n" * 100,
    "one line": "the quick brown fox " * 250,
    "fence": f"Here:\n```python\n{PROGRAM}```\nDone.",
    "indented code": "    x = 1\n\n      y = 2\n" * 200,
    "list": "".join(f"{n}. Item *{n}*\n   - inner\n" for n in range(3, 200)),
    "table": "| A | B |\n|---|--:|\n" + "| one | `two` |\n" * 300 + "\nAfter.",
    "quote": "> Said once.\n>\n" * 300,
    "code in a list": "1. First\n2. Write:\n   ```python\n"
    + "".join(f"   {line}\n" for line in PROGRAM.splitlines())
    + "   ```\n3. Run it.",
    "nested fences": "```markdown\n" + "Run:\n```bash\nls\n  pwd\n```\n" * 200 + "```\nDone.",
    "maths": "So\n\\[\na\n=\n- b\n\\]\nand $c$.\n\n" * 150,
}


def rendered(text):
    return render(Source([(text, None)]))


def words(nodes):
    return "".join(node if isinstance(node, str) else words(node[2]) for node in nodes)


def find(nodes, tag):
    elements = [node for node in nodes if not isinstance(node, str)]
    return [hit for node in elements for hit in ([node] if node[0] == tag else find(node[2], tag))]


def outline(nodes):
    """The elements, however their text is split."""
    return "".join(n if isinstance(n, str) else f"<{n[0]} {n[1]}>{outline(n[2])}</>" for n in nodes)


@pytest.mark.parametrize(
    "text",
    [
        "x**2 + y**2 = z**2",
        "(a+b)*(c+d)*(e+f)",
        r"\\server\share",
        "Call __init__ on snake_case_name; 2 * 3 * 4",
        "It costs $5, or $10 with tax",
        "<b onclick=x>a</b> [a](javascript:alert(1)) ![b](x.png)",
        "[1]: https://example.com/unused",
    ],
)
def test_what_only_looks_like_markup_is_shown_as_written(text):
    assert outline(rendered(text)) == f"<p {{}}>{text}</>"


@pytest.mark.parametrize(
    "form", ["$X$", r"\(X\)", "$$X$$", r"\[ X \]", "Thus\n$$\nX\n$$", "- Thus\n  \\[\n  X\n  \\]"]
)
def test_each_way_of_writing_maths_is_typeset(form):
    [fraction] = find(rendered(form.replace("X", r"\frac{\alpha}{2}")), "mfrac")
    assert [words([part]) for part in fraction[2]] == ["\N{GREEK SMALL LETTER ALPHA}", "2"]


def test_maths_gets_no_link_or_style_and_bad_maths_is_shown_as_written():
    tree = outline(rendered(r"$\href{javascript:x}{a} \style{color:red}{b}$"))
    assert "<math" in tree
    assert "javascript" not in tree
    assert "red" not in tree
    assert words(find(rendered(r"$\left( x^$"), "code")) == r"\left( x^"


def test_a_fence_inside_a_markdown_fence_stays_in_it():
    inner = "# Use\n```bash\nif a; then\n    b\nfi\n```\nEnd\n"
    tree = rendered(f"```markdown\n{inner}```\n\n```python\nif a:\n    b\n```\n\n    indented\n")
    assert [words([code]) for code in tree] == [inner, "if a:\n    b\n", "indented\n"]


def test_drafted_text_is_marked_through_markup_and_highlighting():
    runs = [
        ("🐝 a **a ", None),
        ("a** [a](http://a.a) a", "one"),
        (" a\r\n\n```python\npython = 'py", None),
        ("thon'\n", "two"),
        ("```", None),
    ]
    tree = render(Source(runs))
    marks = [(mark[1]["strategy"], words([mark])) for mark in find(tree, "mark")]
    assert "".join(text for by, text in marks if by == "one") == "a a a"
    assert "".join(text for by, text in marks if by == "two") == "thon'\n"
    assert "<span {'kind': 'string'}>'py<mark" in outline(tree)


def join(before, after, depth):
    if not (depth and before and after):
        return before + after
    tag, attributes, children = before[-1]
    assert after[0][0] == tag
    return [*before[:-1], [tag, attributes, join(children, after[0][2], depth - 1)], *after[1:]]


@pytest.mark.parametrize("kind", LONG)
def test_a_growing_reply_renders_as_the_whole_does_from_a_bounded_rest(kind):
    text, chance = LONG[kind], random.Random(0)
    settled, depth, rest, at = [], 0, [], 0
    while at < len(text):
        piece = text[at : (at := at + chance.randint(1, 150))]
        answer = render_growing(Source([*rest, (piece, None)]))
        rest = answer["rest"]
        if answer["settled"]:
            settled, depth = join(settled, answer["settled"], depth), answer["depth"]
        assert len(Source(rest).text) < LONG_BLOCK + 200
    assert outline(join(settled, answer["open"], depth)) == outline(rendered(text))


def test_any_mixture_of_markup_renders():
    parts = [*"\n\n\n\t\r\0 *_`$|>#-[]()\\&", "```", "```md\n", "1. ", "|-|\n", "\\[", "\\]", "$$"]
    parts += ["[a]: http://a\n", "    ", "word " * 130, "> " * 50, "~~", "&amp;", "\n===\n"]
    chance = random.Random(0)
    for _ in range(300):
        text = "".join(chance.choices(parts, k=chance.randint(0, 30)))
        answer = render_growing(Source([(text, "drafter")]))
        assert text.endswith("".join(run for run, by in answer["rest"] if by))


def test_the_route_needs_the_key_and_well_formed_runs(start):
    client = start("--api-key", "honey")
    assert client.post("/page/render", json={"runs": []}).status_code == 401
    client.headers["Authorization"] = "Bearer honey"
    assert words(client.ask("/page/render", runs=[["*Hi*", None]])["whole"]) == "Hi"
    assert "'runs'" in client.refusal("/page/render", runs=[["Hi"]])
