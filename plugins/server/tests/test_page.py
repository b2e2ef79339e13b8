"""The chat page, in headless Chromium."""

import json
import os
import re
import shutil
from urllib.parse import urlsplit

import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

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
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
CHAT = "**/v1/chat/completions"
PROGRAM = "".join(f"def f{n}(x):\n    return x + {n}\n" for n in range(100))
DROP = """([name, text]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], name));
    return document.body.dispatchEvent(
        new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
PASTE = """([name, text]) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([text], name));
    document.activeElement.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""
COUNT_NEW_NODES = """() => {
    window.newNodes = [];
    new MutationObserver((changes) => {
        const added = changes.flatMap((change) => [...change.addedNodes]);
        newNodes.push(...added.map((node) => node.textContent.length));
    }).observe(document.querySelector("#messages"), { childList: true, subtree: true });
}"""


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET.split())


@pytest.fixture
def server(shared_server, tiny_path):
    return shared_server("-m", tiny_path(), "-c", 8192, "--api-prefix", "/bee")


@pytest.fixture
def visit(browser):
    """Open a server's page. It may raise no script error, and call no other site."""
    faults, contexts = [], []

    def visit(client, loaded="tiny.gguf", **device):
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **device)
        contexts.append(context)
        page, own = context.new_page(), (client.url, "data:", "blob:")
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line))
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        page.goto(client.url)
        expect(page.locator("header")).to_contain_text(loaded)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def page(visit, server):
    page = visit(server)
    script(page, "Fine.")
    return page


def script(page, words, pause=0):
    """Have the model say this from now on. Returns a list that collects the page's requests."""
    bodies = []

    def add_fields(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | {"script": words, "pause": pause}))

    page.route(CHAT, add_fields)
    return bodies


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def enter(page, words):
    box(page).fill(words)
    page.keyboard.press("Enter")


def send(page, words, finish=True):
    reply = page.locator(".assistant").nth(page.locator(".assistant").count())
    enter(page, words)
    if finish:
        reply.get_by_text("tokens written").wait_for()
        button(page, "Send").wait_for()
    return reply


def new_chat(page):
    button(page, "New chat").click()
    page.locator("#welcome").wait_for()


def choose(page, name, files):
    with page.expect_file_chooser() as chooser:
        button(page, name).click()
    chooser.value.set_files(files)


def upload(name, content, kind="text/plain"):
    return {"name": name, "mimeType": kind, "buffer": content}


def copied(page, copy_button):
    copy_button.click()
    return page.evaluate("navigator.clipboard.readText()")


def titles(page):
    return page.get_by_role("navigation").get_by_role("link")


def problem(page):
    return page.locator("#problem")


def archive(chats, version=1):
    content = json.dumps({"format": "bee-chats", "version": version, "chats": chats})
    return upload("chats.json", content.encode())


def test_markdown_maths_and_folded_thinking(page):
    script(page, f"<think>Let me see</think>{MARKDOWN}\n\n    indented\n\nSo $\\frac{{a}}{{b}}$.")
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
        "pre .string": '"**not bold**"',
        "pre >> nth=1": "indented",
    }.items():
        assert reply.locator(selector).inner_text().strip() == text
    above, below = (part.bounding_box() for part in reply.locator("mfrac mi").all())
    assert above["y"] + above["height"] <= below["y"]
    assert not reply.get_by_text("Let me see").is_visible()
    reply.locator("summary").click()
    reply.get_by_text("Let me see").wait_for()
    assert " 0 reused" not in send(page, "And then?").inner_text()


def test_model_text_stays_text(page):
    script(page, MARKUP)
    reply = send(page, MARKUP)
    assert reply.locator(".answer").inner_text() == MARKUP.replace("`", "")
    assert page.locator("#messages").locator("img, script, a, b").count() == 0
    assert page.evaluate("window.ran") is None


def test_what_the_model_said_can_be_seen_and_copied(page):
    sums, code = r"x**2 + y**2 = (a+b)*(c+d)*(e+f) \\server\share", "```bash\nif a\n    b\n```"
    script(page, said := f"{sums}\n\n**Use:**\n```markdown\n{code}\n```")
    reply = send(page, "Hi")
    assert reply.locator("p").first.inner_text() == sums
    assert copied(page, button(reply, "Copy code")) == code
    reply.locator("pre").select_text()
    page.keyboard.press("Control+c")
    assert page.evaluate("navigator.clipboard.readText()").rstrip("\n") == code
    assert copied(page, button(reply, "Copy")) == said
    button(reply, "Raw text").click()
    assert reply.locator(".plain").inner_text() == said
    page.evaluate("delete Navigator.prototype.clipboard")  # As over plain HTTP from elsewhere.
    button(page.locator(".user"), "Copy").click()
    box(page).press("Control+v")
    expect(box(page)).to_have_value("Hi")


def test_drafted_tokens_are_coloured_and_the_gauges_move(start, visit):
    pytest.importorskip("bee_spec_copyspec")
    words = "Every worker bee is a sister of all the others."
    flags = ("--spec-type", "copyspec", "--no-spec-dm-adaptive", "--script", f"Well: {words}")
    page = visit(start(*flags))
    drafted = send(page, words).get_by_title("Drafted by copyspec")
    text = "".join(drafted.all_inner_texts())
    assert len(text) > len(words) / 2
    assert "Well" not in text
    assert re.search(r"\d+% of \d+", page.locator("#gauges").inner_text())
    page.reload()
    expect(drafted.first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.get_by_role("checkbox").uncheck()
    expect(drafted.first).to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_chats_and_drafts_outlast_a_reload_back_and_new_chat(page, server):
    send(page, "First")
    page.evaluate(DROP, ["notes.txt", "Honey"])
    button(page, "Remove notes.txt").wait_for()
    box(page).fill("Half a thou")

    def all_is_there():
        expect(page.locator(".answer")).to_have_text("Fine.")
        expect(box(page)).to_have_value("Half a thou")
        expect(button(page, "Remove notes.txt")).to_be_visible()

    page.reload()
    all_is_there()
    page.goto(f"{server.url}/health")
    page.go_back()
    all_is_there()
    new_chat(page)
    expect(box(page)).to_be_empty()
    expect(box(page)).to_be_focused()
    titles(page).click()
    all_is_there()


def test_a_reload_during_a_reply_keeps_the_words_so_far(page):
    script(page, "word " * 700, pause=0.02)
    reply = send(page, "Hi", finish=False)
    reply.get_by_text("word " * 25).wait_for()  # Longer than the time between two saves.
    page.reload()
    expect(reply).to_contain_text(re.compile("word word.*Interrupted", re.DOTALL))


def test_a_second_tab_follows_and_a_reply_goes_on_behind_another_chat(page):
    send(page, "First")
    other = page.context.new_page()
    other.goto(page.url)
    script(page, "word " * 40, pause=0.01)
    send(page, "Second", finish=False).get_by_text("word").wait_for()
    new_chat(page)
    expect(other.locator(".answer").last).to_have_text("word " * 40)


def test_search_rename_delete_undo_export_and_import(page):
    for words in ("About wasps", "About ants"):
        script(page, f"{words[6:]} have six legs")
        send(page, words)
        new_chat(page)
    page.get_by_label("Search chats").fill("WASPS HAVE")
    expect(titles(page)).to_have_text(["About wasps"])
    page.get_by_label("Search chats").clear()
    expect(titles(page)).to_have_count(2)
    titles(page).first.focus()
    for key in ("Tab", "Enter", "<", "b", ">", "Enter"):
        page.keyboard.press(key)
    expect(titles(page)).to_have_text(["<b>", "About wasps"])
    with page.expect_download() as download:
        button(page, "Export").click()

    def delete():
        titles(page).first.hover()
        button(page, "Delete <b>").click()
        expect(titles(page)).to_have_count(1)

    delete()
    page.keyboard.press("Enter")  # Undo has the focus.
    expect(page.locator(".answer")).to_have_text("ants have six legs")
    delete()
    choose(page, "Import", download.value.path())
    expect(page.locator("#notice")).to_contain_text("Imported 1 chat. Skipped 1")
    expect(titles(page)).to_have_text(["<b>", "About wasps"])
    damaged = [{"id": "a", "title": "A", "updated": 0, "messages": [{"role": "user"}]}]
    for file, cause in ((archive([], version=2), "newer"), (archive(damaged), "damaged")):
        choose(page, "Import", file)
        expect(problem(page)).to_contain_text(cause)


def test_opening_with_200_chats_reads_none_of_their_messages(page):
    turn = [
        {"role": "user", "text": "Why?", "files": []},
        {"role": "assistant", "thought": [], "answer": [["Because. " * 200, None]], "note": ""},
    ]
    chats = [{"id": f"c{n}", "title": f"{n}", "updated": n, "messages": turn} for n in range(200)]
    choose(page, "Import", archive(chats))
    page.get_by_text("Imported 200 chats").wait_for()
    page.add_init_script("""
        const { getAll } = IDBObjectStore.prototype;
        window.read = [];
        IDBObjectStore.prototype.getAll = function (range) {
            read.push(this.name);
            return getAll.call(this, range);
        }""")
    page.reload()
    expect(titles(page)).to_have_count(200)
    assert page.evaluate("read") == ["chats"]


def test_retry_and_edit_replace_what_follows_and_can_be_undone(page):
    send(page, "One")
    send(page, "Two")
    bodies = script(page, "Again.")
    button(page, "Retry").last.click()
    expect(page.locator(".answer")).to_have_text(["Fine.", "Again."])
    assert [each["role"] for each in bodies[0]["messages"]] == ["user", "assistant", "user"]
    button(page, "Send").wait_for()
    button(page, "Edit").first.click()
    page.get_by_label("Edited text").fill("Uno")
    page.keyboard.press("Enter")
    expect(page.locator(".bubble, .answer")).to_have_text(["Uno", "Again."])
    button(page, "Undo").click()
    expect(page.locator(".bubble, .answer")).to_have_text(["One", "Fine.", "Two", "Again."])
    button(page, "Edit").last.click()
    page.get_by_label("Edited text").fill("Mine.")
    button(page, "Save").click()
    page.get_by_text("Edited.").wait_for()
    page.reload()
    expect(page.locator(".bubble, .answer")).to_have_text(["One", "Fine.", "Two", "Mine."])


def test_files_attach_by_picker_drop_and_paste_and_text_is_sent_as_typed(page):
    files = [
        upload("code.py", "é = 1\r\n".encode("utf-16")),
        upload("a.zip", b"PK\3\4\0\0"),
        upload("a.png", b"pixels", "image/png"),
    ]
    choose(page, "Attach files", files)
    expect(problem(page)).to_contain_text(re.compile("a.zip is not a text.*a.png.*--mmproj"))
    assert page.evaluate(DROP, ["dropped.md", "```"]) is False  # The browser does not open it.
    button(page, "Remove dropped.md").wait_for()
    page.evaluate(PASTE, ["pasted.txt", "Honey"])
    button(page, "Remove pasted.txt").wait_for()
    bodies = script(page, "Read.")
    send(page, "    indented\nnot")
    assert bodies[0]["messages"][0]["content"][0]["text"] == (
        "code.py:\n```\né = 1\n```\n\ndropped.md:\n````\n```\n````\n\n"
        "pasted.txt:\n```\nHoney\n```\n\n    indented\nnot"
    )


def test_a_wrong_key_is_refused_in_the_dialog(start, visit):
    page = visit(start("--api-key", "honey", "--script", "*In*"), loaded="Needs a key")
    page.get_by_label("API key").fill("wax…")
    page.keyboard.press("Enter")
    page.get_by_role("dialog").get_by_text("refused that key").wait_for()
    page.keyboard.type("honey")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert send(page, "Hi").locator("em").inner_text() == "In"


def test_a_proxy_error_and_a_broken_stream_lose_nothing(page):
    page.route(CHAT, lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=2)
    enter(page, "Hi")
    expect(problem(page)).to_contain_text("A proxy answered 502")
    expect(box(page)).to_have_value("Hi")
    button(page, "Try again").click()
    button(page, "Try again").click()
    expect(page.locator(".bubble, .answer")).to_have_text(["Hi", "Fine."])
    expect(problem(page)).to_be_empty()
    expect(titles(page)).to_have_count(1)
    button(page, "Send").wait_for()
    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    page.route(CHAT, lambda route: route.fulfill(body=half))
    enter(page, "More")
    expect(problem(page)).to_contain_text("connection broke")
    expect(page.locator(".answer")).to_have_text(["Fine.", "Half"])


def test_the_server_goes_away_and_comes_back_with_another_model(start, visit):
    first = start("--script", "Old")
    page = visit(first)
    send(page, "One")
    first.server.drain()
    page.wait_for_function("() => fetch('health').then(() => false, () => true)")
    enter(page, "Two")
    expect(problem(page)).to_contain_text("cannot be reached")
    expect(box(page)).to_have_value("Two")
    flags = ("--alias", "other", "-ctk", "q8_0", "-c", 256, "--script", "New")
    start("--port", urlsplit(first.url).port, *flags)
    button(page, "Try again").click()
    expect(page.locator(".answer")).to_have_text(["Old", "New"])
    expect(page.locator("#model")).to_have_text("other · q8_0 / f16 cache")
    expect(page.locator("#context")).to_contain_text("of 256")


def test_a_full_context_names_the_ways_out_in_view(page):
    send(page, "Hi")
    enter(page, paste := "q7 z9 x3 j5 k1 w8 v2 y6 u4\n" * 400)
    expect(problem(page)).to_contain_text(re.compile("holds 8,192.*Shorten.*new chat.*--ctx-size"))
    expect(problem(page)).to_be_in_viewport(ratio=1)
    button(page, "Move to a new chat").click()
    page.locator("#welcome").wait_for()
    expect(box(page)).to_have_value(paste)


def test_a_message_sent_while_the_model_loads_waits_with_signs_of_progress(page):
    loading = {"error": {"code": 503, "message": "Loading model", "type": "unavailable_error"}}
    page.route("**/props", lambda route: route.fulfill(status=503, json=loading))
    reply = send(page, "q7 z9 " * 700, finish=False)
    reply.get_by_text("Loading the model").wait_for()
    page.evaluate("""() => {
        const waiting = document.querySelector(".waiting");
        window.seen = [];
        new MutationObserver(() => seen.push(waiting.textContent))
            .observe(waiting, { characterData: true, subtree: true });
    }""")
    page.unroute("**/props")
    reply.get_by_text("tokens written").wait_for()
    assert any(re.match(r"Reading [\d,]+ of [\d,]+ tokens", text) for text in page.evaluate("seen"))


def test_the_picker_chooses_among_a_routers_models(launch, visit, tiny_path, tmp_path):
    pytest.importorskip("bee_router")
    (folder := tmp_path / "models").mkdir()
    whole = tiny_path().read_bytes()
    (folder / "sound.gguf").write_bytes(whole)
    (folder / "damaged.gguf").write_bytes(whole[:-100])
    flags = ("--models-dir", folder, "--port", 0, "--backend", "cpu", "-t", 1, "-n", 4)
    stores = dict.fromkeys(("HOME", "HF_HUB_CACHE", "OLLAMA_MODELS", "BEE_CACHE"), str(tmp_path))
    process, client, _ = launch(*flags, "--no-models-autoload", environment=os.environ | stores)
    page = visit(client, loaded="Loads with your next message")
    page.get_by_label("Model", exact=True).select_option("damaged")
    enter(page, "Hi")
    expect(problem(page)).to_contain_text("damaged could not be loaded", timeout=60_000)
    page.get_by_label("Model", exact=True).select_option("sound")
    button(page, "Try again").click()
    page.locator(".note").get_by_text("sound · 4 tokens written").wait_for()
    page.reload()
    expect(page.get_by_label("Model", exact=True)).to_have_value("sound")
    process.terminate()  # It takes its models' processes with it.
    process.wait()


def test_a_double_click_sends_once_and_stop_frees_the_slot_and_keeps_the_words(page, server):
    bodies = script(page, "word " * 700, pause=0.02)
    box(page).fill("Hi")
    button(page, "Send").dblclick()
    reply = page.locator(".assistant")
    reply.get_by_text("word word").wait_for()
    button(page, "Stop").press("Enter")
    reply.get_by_text("Stopped.").wait_for()
    expect(box(page)).to_be_focused()
    server.wait_until(lambda: not server.engine.usage().running)
    assert 2 <= reply.inner_text().count("word") < 700
    assert len(bodies) == 1


def test_scrolling_and_a_selection_stay_while_a_reply_streams(page):
    script(page, f"```python\n{PROGRAM}```", pause=0.002)
    reply, view = send(page, "Hi", finish=False), page.locator("main")
    expect(reply.get_by_text("f20", exact=True)).to_be_attached()
    top = view.evaluate("view => (view.scrollTop -= 20, view.scrollTop)")
    assert top > 0
    reply.get_by_text("f35", exact=True).wait_for()
    assert view.evaluate("view => view.scrollTop") == top
    reply.get_by_text("f30", exact=True).evaluate("node => getSelection().selectAllChildren(node)")
    reply.get_by_text("tokens written").wait_for()
    assert page.evaluate("String(getSelection())") == "f30"
    button(page, "Go to the end").click()
    expect(reply.get_by_text("tokens written")).to_be_in_viewport()


def test_a_reply_of_5000_tokens_is_neither_sent_nor_drawn_again_as_it_grows(page):
    sizes = []

    def measure(request):
        if request.url.endswith("/render") and request.post_data_json.get("growing"):
            sizes.append(sum(len(text) for text, _ in request.post_data_json["runs"]))

    page.set_default_timeout(240_000)
    page.on("request", measure)
    page.evaluate(COUNT_NEW_NODES)
    script(page, said := f"```python\n{PROGRAM * 2}```\n" + "- An item\n" * 150)
    reply = send(page, "Hi")
    written = re.search(r"([\d,]+) tokens written", reply.inner_text())[1]
    assert int(written.replace(",", "")) >= 5000
    assert reply.locator("pre").text_content() == PROGRAM * 2
    assert sum(sizes) < len(said) + 1400 * len(sizes)  # Each carries the news and a bounded rest.
    assert sum(page.evaluate("newNodes")) < 2 * len(said)


def test_a_phone_has_room_for_the_reply_and_a_way_to_a_new_line(visit, server):
    page = visit(server, **PHONE)
    script(page, MARKDOWN)
    enter(page, "One")
    expect(box(page)).to_have_value("One\n")
    button(page, "Send").tap()
    page.locator(".note").get_by_text("tokens written").wait_for()
    assert page.locator("footer").bounding_box()["height"] < 700 / 6
    choose(page, "Attach files", [upload(f"a-long-name-{n}.txt", b"a") for n in range(5)])
    button(page, "Remove a-long-name-4.txt").wait_for()
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.body.scrollWidth") == 390
    button(page, "Chats").tap()
    titles(page).tap()
    expect(page.get_by_role("navigation")).to_be_hidden()


def test_settings_refuse_a_bad_reply_length(page):
    button(page, "Settings").click()
    for length in ("0", "1.5", "-5", "3"):
        page.get_by_label("Most tokens").fill(length)
        page.keyboard.press("Enter")
        assert page.get_by_role("dialog").is_visible() == (length != "3")
    assert re.search("3 tokens written.*Cut off", send(page, "Hi").inner_text())


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_finds_no_barrier(visit, server, scheme):
    axe = pytest.importorskip("axe_playwright_python.sync_playwright").Axe()
    page = visit(server, color_scheme=scheme)
    script(page, f"<think>Hm</think>{MARKDOWN}")
    send(page, "Hi")
    choose(page, "Attach files", [upload("a.txt", b"a"), upload("a.zip", b"\0")])
    expect(problem(page)).not_to_be_empty()
    results = axe.run(page)
    assert not results.violations_count, results.generate_report()


def test_an_image_reaches_a_model_that_sees(start, visit, shared):
    pytest.importorskip("bee_vision")
    folder = shared / "fixtures"
    flags = ("--mmproj", folder / "qwen35-mmproj.gguf", "-c", 1024, "--script", "Seen")
    page = visit(start(*flags, model=folder / "qwen35.gguf"), loaded="qwen35.gguf")

    def tokens_read():
        read, reused = re.search(r"(\d+) read, (\d+)", send(page, "Look").inner_text()).groups()
        return int(read) + int(reused)

    words_alone = tokens_read()
    new_chat(page)
    choose(page, "Attach files", folder / "image.png")
    button(page, "Remove image.png").wait_for()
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
    choose(page, "Attach files", tmp_path / "sign.jpg")
    button(page, "Remove sign.jpg").wait_for()
    assert "honey" in send(page, "What word is written?").inner_text().lower()
    second = send(page, "What colour is the background?").inner_text().lower()
    assert "green" in second
    assert int(re.search(r"(\d+) reused", second)[1]) > 64
