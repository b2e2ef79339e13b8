"""The chat page, in headless Chromium."""

import re
import shutil

import pytest

pytestmark = pytest.mark.slow

SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct:F16"
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update"
MARKDOWN = """# Title
Some **bold**, *slanted*, `a < b` and snake_case_name; 2 * 3 * 4.

1. First
   - Inner
2. Second

| A | B |
|---|---|
| 1 | 2 |

> Quoted [link](https://example.com/a)

```python
print("**not bold**")
```"""
MARKUP = (
    '<img src=x onerror="window.ran=1"> <script>window.ran=1</script> '
    "[a](javascript:window.ran=1) ![b](x.png) `<b>`"
)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET.split())


@pytest.fixture
def visit(browser):
    """Open a server's page. It may raise no script error, and call no other site."""
    faults, context = [], browser.new_context()

    def visit(client, loaded="tiny.gguf"):
        page, own = context.new_page(), (client.url, "data:")
        page.set_default_timeout(90_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line))
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        page.goto(client.url)
        page.get_by_text(loaded).wait_for()
        return page

    yield visit
    context.close()
    assert not faults


def send(page, words, finish=True):
    count = page.locator(".assistant").count()
    page.get_by_label("Message").fill(words)
    page.keyboard.press("Enter")
    reply = page.locator(".assistant").nth(count)
    if finish:
        reply.get_by_text("tokens written").wait_for()
        page.get_by_role("button", name="Send").wait_for()
    return reply


def test_markdown_and_folded_thinking(start, visit):
    page = visit(start("--api-prefix", "/bee", "--script", f"<think>Let me see</think>{MARKDOWN}"))
    reply = send(page, "Hi")
    for selector, text in {
        "h1": "Title",
        "strong": "bold",
        "em": "slanted",
        "p > code": "a < b",
        "ol > li > ul > li": "Inner",
        "ol > li:nth-child(2)": "Second",
        "td:nth-child(2)": "2",
        "blockquote a[href='https://example.com/a']": "link",
        "pre": 'print("**not bold**")',
    }.items():
        assert reply.locator(selector).inner_text().strip() == text
    assert not reply.get_by_text("Let me see").is_visible()
    reply.locator("summary").click()
    reply.get_by_text("Let me see").wait_for()
    assert not page.get_by_role("button", name="Image").is_visible()
    assert " 0 reused" not in send(page, "And then?").inner_text()


def test_model_text_stays_text(start, visit):
    page = visit(start("--script", MARKUP))
    reply = send(page, MARKUP)
    assert reply.locator(".answer").inner_text() == MARKUP.replace("`", "")
    assert page.locator("#messages").locator("img, script, a, b").count() == 0
    assert page.evaluate("window.ran") is None


def test_drafted_tokens_are_coloured_and_the_gauges_move(start, visit):
    pytest.importorskip("bee_spec_copyspec")
    words = "Every worker bee is a sister of all the others."
    flags = ("--spec-type", "copyspec", "--no-spec-dm-adaptive", "--script", f"Well: {words}")
    page = visit(start(*flags))
    drafted = send(page, words).get_by_title("Drafted by copyspec")
    text = "".join(drafted.all_inner_texts())
    assert len(text) > len(words) / 2
    assert "Well" not in text

    def colour():
        return drafted.first.evaluate("node => getComputedStyle(node).backgroundColor")

    assert colour() != "rgba(0, 0, 0, 0)"
    page.get_by_role("checkbox").uncheck()
    assert colour() == "rgba(0, 0, 0, 0)"
    assert "–" not in page.locator("#gauges").inner_text()


def test_stop_frees_the_slot_and_keeps_the_words(start, visit):
    client = start("--script", "word " * 700, "--pause", 0.02)
    page = visit(client)
    reply = send(page, "Hi", finish=False)
    reply.get_by_text("word word").wait_for()
    page.get_by_role("button", name="Stop").click()
    reply.get_by_text("Stopped.").wait_for()
    client.wait_until(lambda: not client.engine.usage().running)
    assert 2 <= reply.inner_text().count("word") < 700


def test_it_asks_for_a_key_and_hands_back_a_refused_message(start, visit):
    page = visit(start("--api-key", "honey", "-c", 128), loaded="Invalid API Key")
    page.get_by_label("API key").fill("honey")
    page.get_by_role("button", name="Done").click()
    page.get_by_text("tiny.gguf").wait_for()
    send(page, "x" * 200, finish=False).get_by_text("exceeds the available context").wait_for()
    assert page.get_by_label("Message").input_value() == "x" * 200


def test_an_image_reaches_a_model_that_sees(start, visit, shared):
    pytest.importorskip("bee_vision")
    folder = shared / "fixtures"
    flags = ("--mmproj", folder / "qwen35-mmproj.gguf", "-c", 1024, "--script", "Seen")
    page = visit(start(*flags, model=folder / "qwen35.gguf"), loaded="qwen35.gguf")

    def tokens_read():
        read, reused = re.search(r"(\d+) read, (\d+)", send(page, "Look").inner_text()).groups()
        return int(read) + int(reused)

    words_alone = tokens_read()
    page.get_by_role("button", name="New chat").click()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image").click()
    chooser.value.set_files(folder / "image.png")
    page.get_by_title("Remove").wait_for()
    assert tokens_read() > words_alone
    assert page.locator(".user img").evaluate("image => image.naturalWidth") > 0


def test_a_real_model_reads_an_attached_photo_and_still_sees_it_a_turn_later(
    shared_server, visit, tmp_path
):
    pytest.importorskip("bee_vision")
    from PIL import Image, ImageDraw, ImageFont

    sign = Image.new("RGB", (640, 480), "green")
    ImageDraw.Draw(sign).text((320, 240), "HONEY", "white", ImageFont.load_default(128), "mm")
    upright = Image.Exif()
    upright[0x0112] = 6  # As a phone saves it: on its side, with a note of how to turn it.
    sign.rotate(90, expand=True).save(tmp_path / "sign.jpg", exif=upright)
    flags = ("--image-max-tokens", 64, "--temp", 0, "-n", 12, "-c", 1024)
    page = visit(shared_server("-hf", SEEING, *flags), loaded="SmolVLM")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image").click()
    chooser.value.set_files(tmp_path / "sign.jpg")
    page.get_by_title("Remove").wait_for()
    assert "honey" in send(page, "What word is written?").inner_text().lower()
    second = send(page, "What colour is the background?").inner_text().lower()
    assert "green" in second
    assert int(re.search(r"(\d+) reused", second)[1]) > 64
