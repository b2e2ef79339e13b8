import concurrent.futures
import datetime
import json
import logging
import tracemalloc

import numpy as np
import pytest

from bee_core import BeeError, ConfigError, ModelError, RequestError
from bee_core.loading.gguf_file import open_gguf
from bee_core.testing.tiny_models import tiny_file
from bee_core.text import template_limits
from bee_core.text.chat_template import CHATML, ChatTemplate
from bee_core.text.tokenizer import Tokenizer

MESSAGES = [{"role": "user", "content": "Hi"}]


def render(source, **variables):
    return ChatTemplate(source, "<s>", "</s>").render(MESSAGES, **variables)


@pytest.mark.parametrize("name", ["qwen3", "qwen3moe", "qwen35", "qwen35moe"])
def test_golden_prompts_and_tokens(shared, name):
    file = open_gguf(shared / f"fixtures/{name}.gguf")
    golden, tokenizer = np.load(shared / f"fixtures/{name}.npz"), Tokenizer(file)
    text = ChatTemplate.from_file(file, tokenizer).render(json.loads(str(golden["chat_messages"])))
    assert text == str(golden["chat_text"])
    assert tokenizer.encode(text) == golden["tokens"][: golden["chat_len"]].tolist()
    assert tokenizer.encode(str(golden["prompt"])) == golden["prompt_tokens"].tolist()
    assert tokenizer.decode(golden["greedy_tokens"], special=True) == str(golden["greedy_text"])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token ~ messages[0].content ~ 1 ~ absent ~ eos_token }}", "<s>Hi1</s>"),
        ("{{ {'b': 'é<', 'a': [1]} | tojson }}", '{"b": "é<", "a": [1]}'),
        ("{{ [1] | tojson(indent=2) }}", "[\n  1\n]"),
        ("{% for i in range(9) %}{{ i }}{% if i %}{% break %}{% endif %}{% endfor %}", "01"),
        (
            "{% for i in [1, 2, 3] if i > 1 %}{{ loop.length }}{{ loop.last }}{% endfor %}",
            "2False2True",
        ),
        ("{% for k, v in {'a': 1}.items() %}{{ (k, v)[::-1] }}{% endfor %}", "(1, 'a')"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("  {% if tools is none %}\nplain\n  {% endif %}\n", "plain\n"),
        ("{{ '{}-{x:>3}'.format(1, x=2) }} {{ '%s' % 3 }} {{ '-'.join('ab') }}", "1-  2 3 a-b"),
        ("{{ messages | map(attribute='role') | map('upper') | join(',') }}", "USER"),
        ("{% set n = namespace(x=1) %}{% set n.x = n.x * 2 ** 3 %}{{ n.x }}", "8"),
    ],
)
def test_renders_as_transformers_does(source, expected):
    assert render(source) == expected


def test_variables_and_the_date_reach_the_template():
    source = "{{ enable_thinking }} {{ tools[0].name }} {{ add_generation_prompt }}"
    variables = {"enable_thinking": False, "add_generation_prompt": False}
    assert render(source, tools=[{"name": "f"}], **variables) == "False f False"
    assert abs(int(render("{{ strftime_now('%Y') }}")) - datetime.date.today().year) <= 1


def test_faults_are_one_line():
    with pytest.raises(RequestError, match=r"refused.*Roles must alternate\.$"):
        render("{{ raise_exception('Roles must\nalternate.') }}")
    with pytest.raises(RequestError, match="concatenate"):
        render("{{ 'a' + messages }}")
    with pytest.raises(ModelError, match=r"line 2.*--chat-template-file"):
        ChatTemplate("\n{% if %}")


def test_chatml_stands_in_and_says_so(tokenizer, caplog):
    file = tiny_file(metadata={"tokenizer.chat_template": None})
    with caplog.at_level(logging.WARNING, "bee"):
        text = ChatTemplate.from_file(file, tokenizer).render(MESSAGES)
    assert text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert "ChatML" in caplog.text


def test_a_given_source_replaces_the_files(tokenizer):
    file = tiny_file()
    assert ChatTemplate.from_file(file, tokenizer, "{{ eos_token }}").render([]) == "<|im_end|>"
    assert ChatTemplate.from_file(file, tokenizer, "chatml").source == CHATML
    with pytest.raises(ConfigError, match="llama2"):
        ChatTemplate.from_file(file, tokenizer, "llama2")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\r\n", " \r\n", "\r\n\r\n  \r\n"])
def test_a_template_file_as_people_save_it(load, tmp_path, encoding, ending):
    source = (
        "{% for m in messages %}\r\n{{ m.role }}: {{ m.content }}\r\n{% endfor %}\r\n{{ 'é:' }}"
    )
    (tmp_path / "chat.jinja").write_bytes((source + ending).encode(encoding))
    assert load(chat_template_file=tmp_path / "chat.jinja").render(MESSAGES) == "user: Hi\né:"


def test_a_template_file_may_be_a_checkpoints_json(load, tmp_path):
    file, source = tmp_path / "tokenizer_config.json", '{{ messages[0].content + "\\n" }}'
    for kept in (source, [{"name": "default", "template": source}]):
        file.write_text(json.dumps({"chat_template": kept, "eos_token": "x"}))
        assert load(chat_template_file=file).render(MESSAGES) == "Hi\n"
    for text in ("", '{"eos_token": "x"}', '{"chat_template": null}'):
        file.write_text(text)
        with pytest.raises(ConfigError, match=r"tokenizer_config\.json holds no chat template"):
            load(chat_template_file=file)


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ (messages | attr('__class__')).__name__ }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
        "{{ ('{0.__class__.__name__}' | attr('format'))(messages) }}",
        "{{ (messages | map('string')).gi_frame.f_globals }}",
        "{{ messages.append(1) }}",
        "{% include 'pyproject.toml' %}",
    ],
)
def test_python_is_out_of_reach(source):
    with pytest.raises(BeeError):
        render(source)
    assert len(MESSAGES) == 1


def repeated(step, start="'ab'"):
    loop = f"{{% for _ in range(60) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{{{{ n.x }}}}"


BIG = "{% set s = 'a' * 100000 %}"
RUNAWAYS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    BIG + "{% for a in s %}{% for b in s if false %}{% endfor %}{% endfor %}",
    BIG + "{% for a in s %}{{ s }}{% endfor %}",
    BIG + "{% set all %}{% for a in s %}{{ s }}{% endfor %}{% endset %}",
    BIG + "{% for a in 'ab' if a == 'b' recursive %}{{ loop(s * 2) }}{{ loop('bb') }}{% endfor %}",
    BIG + "{{ s.replace('a', s) }}",
    BIG + "{{ s | replace('', s) }}",
    BIG + "{{ s | join(s) }}",
    BIG + "{{ s.join(s) }}",
    BIG + "{{ s | map('center', 500000) | list }}",
    BIG + "{{ s | map('replace', 'a', s) | sort }}",
    BIG + "{{ ('{0}' * 9999).format(s) }}",
    BIG + "{{ s.rsplit('a' * 29999 + 'b' + 'a' * 29999) }}",
    BIG + "{{ s | list | tojson(separators=(s, s)) }}",
    BIG + "{{ " + " ~ ".join(["s"] * 900) + " }}",
    "{% set s = 'a' * 999999 %}" + "{% set v = s[1:] %}" * 400,
    "{{ range(10 ** 9) | list }}",
    "{{ 'a' * 10 ** 10 }}",
    "{{ 10 ** 10 * [1] }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ 'a' | center(9999999999) }}",
    "{{ 'a'.ljust(9999999999) }}",
    "{{ 'a\tb'.expandtabs(999999999) }}",
    "{{ (1).to_bytes(999999999) }}",
    "{{ ('a\n' * 9999) | indent(999999) }}",
    "{{ [1] | tojson(indent=999999999) }}",
    "{{ '%999999999d' % 1 }}",
    "{{ '%*d' | format(999999999, 1) }}",
    "{{ '{:{}}'.format(1, 999999999) }}",
    "{{ 5 | round(-999999999) }}",
    "{{ ([[1]] * 99999) | sum(start=[]) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% macro f(n) %}{{ (f(n - 1) ~ f(n - 1)) if n }}{% endmacro %}{{ f(40) }}",
    "{% macro f(n) %}{{ f(n - 1, varargs, varargs) if n else varargs }}{% endmacro %}{{ f(40) }}",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
    *map(repeated, ["n.x + n.x", "n.x ~ n.x", "[n.x, n.x]", "(n.x, n.x)", "dict(a=n.x, b=n.x)"]),
    repeated("n.x | tojson"),
    repeated("n.x * n.x", start="3"),
]


@pytest.mark.timeout(20)
@pytest.mark.parametrize("source", RUNAWAYS, ids=lambda source: source[-48:])
def test_runaway_templates_are_stopped_in_little_memory(source, monkeypatch):
    monkeypatch.setattr(template_limits, "BASE_SECONDS", 0.1)
    tracemalloc.start()
    try:
        with pytest.raises(BeeError, match=r"\AThe chat template [^\n]*(too|may not|computed)"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 300e6
    finally:
        tracemalloc.stop()


def test_long_conversations_render_from_several_threads():
    template = ChatTemplate(
        "{% set n = namespace(text='') %}"
        "{% for m in messages %}{% set n.text = n.text + m.content %}{% endfor %}{{ n.text }}"
    )

    def rendered(letter):
        return template.render([{"role": "user", "content": letter * 8000}] * 400)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(rendered, "abc")) == [letter * 3_200_000 for letter in "abc"]


@pytest.mark.parametrize(
    ("content", "rendered"),
    [("Hi", " Hi"), ("", " "), ("@a@", "@a@"), ("<image>@", " <image>@")],
)
def test_a_template_that_takes_only_parts(content, rendered):
    template = ChatTemplate(
        "{% set parts = messages[0].content %}{{ '' if parts[0].type == 'image' else ' ' }}"
        "{% for part in parts %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    )
    messages = [{"role": "user", "content": content}]
    assert template.render(messages, image_marker="@") == rendered
