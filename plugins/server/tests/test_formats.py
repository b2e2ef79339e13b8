"""Each reply format, with a model that prefers its words: the grammar must let them through."""

# ruff: noqa: E501, RUF071 - A case to a line; prompts are compared as text, not as paths.

import json
import os
import re
import time

import jinja2.sandbox
import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bee_core import RequestError, ToolCall
from bee_core.loading.gguf_file import open_gguf

HI = [{"role": "user", "content": "Hi"}]
READ = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "offset": {"type": "integer"},
        "limit": {"type": "integer"},
    },
    "required": ["path"],
}
QWEN = ("<think>", "</think>", "<tool_call>", "</tool_call>")
MISTRAL = ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]")
# By format: its template, and the markers that its models have as control tokens.
FORMATS = {
    "qwen-json": ("json", QWEN),
    "qwen-xml": ("xml", ()),
    "llama3": ("bare", ("<|python_tag|>",)),
    "smollm3": ("formats/smollm3", ()),
    "glm": ("formats/glm", ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")),
    "gemma4": (
        "formats/gemma4",
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "harmony": ("formats/harmony", ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>")),
    "mistral": ("formats/mistral", MISTRAL),
    "mistral-list": ("formats/mistral-list", MISTRAL),
}


def tool(name, schema, **more):
    return {
        "type": "function",
        "function": {"name": name, "description": "It", "parameters": schema, **more},
    }


TOOLS = [tool("read", READ)]


def xml(name="read", **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def tagged(arguments, name="read"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def read(**arguments):
    return ToolCall("read", arguments)


A = read(path="a")
JSON_A = tagged('{"path": "a"}')
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>Hm."
# The format, what the model writes, and its reasoning, content and calls. None: all is content.
# fmt: off
CASES = [
    ("qwen-json", tagged('{"path": "a", "limit": 20, "offset": 100}'), "", "", [read(path="a", limit=20, offset=100)]),
    ("qwen-json", f"<think>\nHm.\n</think>\n\nSure.\n\n{JSON_A}\n{JSON_A}\nDone.", "Hm.", "Sure.\nDone.", [A, A]),
    ("qwen-json", f"<think>I will.\n{JSON_A}", "I will.", "", [A]),
    ("qwen-json", "Calls go in a `<tool_call>` tag.", "", None, []),
    ("qwen-json", 'Write `<tool_call>{"name": "read", "arguments": {}}</tool_call>`.', "", None, []),
    ("qwen-json", f"So:\n```\n{tagged('{}', 'NAME')}\n```", "", None, []),
    ("qwen-json", 'It is {"name": "read", "arguments": {}} in JSON.', "", None, []),
    ("qwen-json", tagged('{"ice": 1}', "juice"), "", "", [ToolCall("juice", {"ice": 1})]),
    ("qwen-json", '{"name": "read", "arguments": {"path": "a"}}', "", "", [A]),
    ("qwen-json", '<tool_call>{"arguments": {"path": "a"}, "name": "read"}</tool_call>', "", "", [A]),
    ("qwen-json", tagged(r'"{\"path\": \"a\"}"'), "", "", [A]),
    ("qwen-json", tagged('{"path": "a\n\tb \\d \\u00e9}</tool_call>"}'), "", "", [read(path="a\n\tb \\d é}</tool_call>")]),
    ("qwen-json", JSON_A.removesuffix("\n</tool_call>"), "", "", [A]),
    ("qwen-json", xml(path="a", limit=2), "", "", [read(path="a", limit=2)]),
    ("qwen-xml", f"Hm.</think>\n\n{xml(limit=2, path=12)}", "Hm.", "", [read(limit=2, path="12")]),
    ("qwen-xml", f"</think>I will look.\n\n{xml(path='a').removeprefix('<tool_call>')[1:]}", "", "I will look.", [A]),
    ("qwen-xml", f"</think>{xml('other', path='a')[12:]}", "", xml("other", path="a")[12:], []),
    ("qwen-xml", "</think>#include <functional>", "", "#include <functional>", []),
    ("qwen-xml", "</think>Calls go in a `<tool_call>` tag.", "", "Calls go in a `<tool_call>` tag.", []),
    ("qwen-xml", "It is <tool_call>\n<function=NAME> and so on.</think>Yes", "It is <tool_call>\n<function=NAME> and so on.", "Yes", []),
    ("qwen-xml", "Or <function=read> perhaps.</think>Yes", "Or <function=read> perhaps.", "Yes", []),
    ("qwen-xml", f"a{xml(path='a')}\n</think>\nb", "a", "b", [A]),
    ("qwen-xml", xml(path="<a>\n  </parameter>\n</parameters>\n"), "", "", [read(path="<a>\n  </parameter>\n</parameters>\n")]),
    ("qwen-xml", "<function=read><parameter=path>a</parameter><parameter=limit>2</parameter></function>", "", "", [read(path="a", limit=2)]),
    ("qwen-xml", xml(path="a").replace("</parameter>\n", ""), "", "", [A]),
    ("qwen-xml", xml(path=""), "", "", [read(path="")]),
    ("llama3", '<|python_tag|>{"name": "read", "parameters": {"path": "a"}}', "", "", [A]),
    ("llama3", "; ".join(['{"type": "function", "name": "read", "parameters": {"path": "a"}}'] * 2), "", "", [A, A]),
    ("llama3", '{"name": "Ann", "parameters": {}}', "", None, []),
    ("smollm3", f"<think>Hm.</think>\n{JSON_A}\n{JSON_A}", "Hm.", "", [A, A]),
    ("glm", "\n<think>Hm.</think>\nSure.\n<tool_call>read<arg_key>limit</arg_key><arg_value>2</arg_value><arg_key>path</arg_key><arg_value>a\n</arg_value></tool_call>", "Hm.", "Sure.", [read(limit=2, path="a\n")]),
    ("glm", "The <tool_call>read tag", "", None, []),
    ("gemma4", '<|channel>thought\nHm.\n<channel|><|tool_call>call:read{limit:2,path:<|"|>a "b",\n{c}<|"|>}<tool_call|>', "Hm.", "", [read(limit=2, path='a "b",\n{c}')]),
    ("gemma4", "<|channel>thought\n<channel|>Yes", "", "Yes", []),
    ("harmony", f"{ANALYSIS}{FINAL}Yes", "Hm.", "Yes", []),
    ("harmony", f'{ANALYSIS}<|end|><|start|>assistant<|channel|>commentary to=functions.read <|constrain|>json<|message|>{{"path": "a"}}', "Hm.", "", [A]),
    ("harmony", '<|channel|>commentary<|message|>Sure.<|end|><|start|>assistant to=functions.read<|channel|>commentary json<|message|>{"path":"a"}', "", "Sure.", [A]),
    ("harmony", "<|channel|>final<|message|>Say to=functions.read so", "", "Say to=functions.read so", []),
    ("mistral", "[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes.", []),
    ("mistral", 'Sure.[TOOL_CALLS]read[ARGS]{"path": "a"}[TOOL_CALLS]read[ARGS]{"path": "a"}', "", "Sure.", [A, A]),
    ("mistral-list", '[TOOL_CALLS][{"name": "read", "arguments": {"path": "a"}, "id": "abcdefghi"}, {"name": "read", "arguments": {"path": "a"}}]', "", "", [A, A]),
    ("mistral-list", '[TOOL_CALLS]read[ARGS]{"path": "a"}', "", "", [A]),
]
# fmt: on


@pytest.mark.parametrize(("name", "words", "reasoning", "content", "calls"), CASES)
@pytest.mark.parametrize("drafting", [False, True])
def test_the_caller_gets_what_the_model_meant(
    embedded, name, words, reasoning, content, calls, drafting
):
    options = {"spec_type": "copyspec", "spec_dm_adaptive": False} if drafting else {}
    # Without control tokens every marker comes in pieces, and a prompt can hold the whole reply.
    template, controls = FORMATS[name]
    engine = embedded(template, () if drafting else controls, **options)
    messages = [{"role": "user", "content": f"Repeat {words}" if drafting else "Hi"}]
    stream = engine.stream(messages, tools=TOOLS, prefer=words, max_tokens=300)
    deltas = [delta for piece in stream for delta in piece.deltas]
    result = stream.result
    assert (result.text, result.stop_type, result.warnings) == (words, "eos", [])
    assert result.content == (words if content is None else content)
    assert (result.reasoning, result.tool_calls) == (reasoning, calls)
    assert "".join(delta.text for delta in deltas if delta.kind == "text") == result.content
    assert not drafting or len(words) < 40 or result.timings["draft_n_accepted"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_template_gets_its_own_format(embedded, name):
    assert embedded(*FORMATS[name]).chat_traits.reply_format == name


@pytest.mark.parametrize("name", FORMATS)
def test_a_required_call_and_a_schema_hold_in_every_format(embedded, name):
    schema = {
        "properties": {
            "size": {"enum": ["s", "m"]},
            "n": {"type": "integer", "minimum": 1, "maximum": 9},
        },
        "type": "object",
        "required": ["size", "n"],
    }
    engine, thought = embedded(*FORMATS[name]), "Hm.</think>" * (name == "qwen-xml")
    for seed in range(3):
        options = {"seed": seed, "max_tokens": 400, "prefer": thought or None}
        if name != "qwen-xml":
            options["logit_bias"] = {
                engine.tokenize(each)[0]: -99
                for each in ("<think>", "[THINK]", "<|channel>")
                if len(engine.tokenize(each)) == 1
            }
        tools = [tool("tea", schema)]
        result = engine.generate(HI, tools=tools, tool_choice="tea", **options)
        if not result.reasoning or result.stop_type == "eos":
            (call,) = result.tool_calls
            jsonschema.validate(call.arguments, schema)
            assert (result.content, result.stop_type) == ("", "eos")
        result = engine.generate(HI, json_schema=schema, **options)
        if not result.reasoning or result.stop_type == "eos":
            jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize(
    ("name", "thought"),
    [
        ("qwen-json", "<think>Hm.</think>\n\n"),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>"),
        ("harmony", ANALYSIS + FINAL),
        ("mistral", "[THINK]Hm.[/THINK]"),
    ],
)
def test_what_is_set_for_the_answer_leaves_the_thought_alone(embedded, name, thought):
    engine = embedded(*FORMATS[name])
    result = engine.generate(HI, json_schema=READ, prefer=thought + '{"path": "a"}')
    assert (result.reasoning, result.text) == ("Hm.", '{"path": "a"}')
    result = engine.generate(HI, grammar='root ::= "Yes"', prefer=f"{thought}No")
    assert (result.reasoning, result.text) == ("Hm.", "Yes")
    result = engine.generate(HI, stop=[".", "\n"], prefer=f"{thought}Yes. No.")
    assert (result.reasoning, result.content, result.stopping_word) == ("Hm.", "Yes", ".")
    assert result.text == f"{thought}Yes"


def test_a_stop_string_never_cuts_a_call_unless_it_names_a_marker(embedded):
    engine = embedded(*FORMATS["qwen-json"])
    assert engine.generate(HI, tools=TOOLS, stop=["\n", '"'], prefer=JSON_A).tool_calls == [A]
    assert engine.generate(HI, stop="</think>", prefer="<think>a</think>b").text == "<think>a"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("qwen-json", tagged('{"limit": 1}')),
        ("qwen-json", tagged('{"limit": "x", "path": "a"}')),
        ("qwen-xml", xml(limit=1)),
        (
            "qwen-xml",
            xml(limit=1).replace("</function>", "<parameter=limit>\n2\n</parameter>\n</function>"),
        ),
        ("gemma4", "<|tool_call>call:read{limit:1}<tool_call|>"),
    ],
)
def test_a_call_that_breaks_its_schema_is_mended(embedded, name, words):
    schema = READ | {"properties": READ["properties"] | {"path": {"enum": ["a", "b"]}}}
    engine = embedded(*FORMATS[name])
    stream = engine.stream(HI, tools=[tool("read", schema)], prefer=words, seed=1, max_tokens=200)
    written = "".join(d.text for piece in stream for d in piece.deltas if d.kind == "call")
    jsonschema.validate(json.loads(written), schema)
    assert written.count('"limit"') == 1


@pytest.mark.parametrize(
    ("kinds", "written", "value"),
    [
        (["string", "null"], "null", None),
        (["string", "null"], "None", None),
        (["string", "null"], "nullable", "nullable"),
        (["string", "integer"], "2 dollars", "2 dollars"),
        (["string", "integer"], "2", 2),
        (["string", "integer"], "2.5", "2.5"),
        (["string", "boolean"], '"quoted"', '"quoted"'),
        ("string", "null", "null"),
        ("boolean", "True", True),
    ],
)
def test_bare_values_take_their_type_from_the_schema(embedded, kinds, written, value):
    tools = [tool("read", {"properties": {"a": {"type": kinds}}})]
    result = embedded("xml").generate(HI, tools=tools, prefer=xml(a=written))
    assert result.tool_calls == [read(a=value)]


def test_one_call_at_most_when_asked(embedded):
    for name, words in (("qwen-json", f"{JSON_A}\n{JSON_A}"), CASES[-2][:2]):
        result = embedded(*FORMATS[name]).generate(
            HI, tools=TOOLS, parallel_tool_calls=False, prefer=words
        )
        assert (result.tool_calls, result.content, result.stop_type) == ([A], "", "eos")


def test_a_call_that_was_cut_is_not_passed_for_whole(embedded):
    result = embedded("json").generate(HI, tools=TOOLS, prefer=JSON_A, max_tokens=40)
    assert (result.tool_calls, result.stop_type) == ([], "limit")


def test_what_is_not_enforced_is_told(embedded):
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    engine = embedded("json")
    (warning,) = engine.generate(HI, tools=[tool("f", schema)], max_tokens=1).warnings
    assert re.search("'f'.*'tags'.*uniqueItems", warning)
    assert "uniqueItems" in engine.generate(HI, json_schema=schema, max_tokens=1).warnings[0]
    with pytest.raises(RequestError, match="uniqueItems"):
        engine.generate(HI, json_schema=schema, strict=True)
    mail = {"properties": {"to": {"type": "string", "format": "email"}}}
    assert (
        "format" in embedded("xml").generate(HI, tools=[tool("f", mail)], max_tokens=1).warnings[0]
    )


def test_a_format_that_cannot_read_the_templates_call_is_not_trusted(embedded):
    source = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}"
        "<tool_calls>{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
        "{% endfor %}{# Not <tool_call>, nor parameters. #}"
    )
    engine = embedded(source)
    assert engine.render(HI, tools=TOOLS) == json.dumps(TOOLS) + "Hi"
    assert "stay text" in engine.generate(HI, tools=TOOLS, max_tokens=1).warnings[0]
    result = engine.generate(HI, tools=TOOLS, tool_choice="auto", prefer=JSON_A)
    assert result.tool_calls == [A]
    assert "Qwen's form" in result.warnings[0]


def test_shapes_that_only_a_template_knows_reach_it_as_they_are(embedded):
    engine = embedded("{{ tools }}{% for m in messages %}|{{ m.role }}:{{ m.content }}{% endfor %}")
    assert engine.render([*HI, {"role": "tool", "content": "A"}]) == "None|user:Hi|tool:A"
    assert engine.render(HI, tools=["def f()"]) == "['def f()']|user:Hi"
    assert "stay text" in engine.generate(HI, tools=["def f()"], max_tokens=1).warnings[0]


def calling(*calls):
    records = [
        {
            "id": f"call0000{n}",
            "type": "function",
            "function": {"name": c.name, "arguments": c.arguments},
        }
        for n, c in enumerate(calls)
    ]
    results = [
        {"role": "tool", "tool_call_id": r["id"], "content": f"Result {r['id'][-1]}"}
        for r in records
    ]
    return [{"role": "assistant", "content": "", "tool_calls": records}, *results]


@pytest.mark.parametrize("name", FORMATS)
def test_no_history_is_refused_or_loses_a_part(embedded, name):
    first, *results = calling(read(path="one"), read(path="two"))
    first["tool_calls"][0]["id"] = results[0]["tool_call_id"] = "toolu_0123456789abcdef"
    said = [{"role": "user", "content": word} for word in ("Also", "Again")]
    text = embedded(*FORMATS[name]).render([*HI, first, *results, *said], tools=TOOLS)
    assert all(part in text for part in ("one", "two", "Result 0", "Result 1", "Also", "Again"))


def test_an_effort_that_the_template_lacks_becomes_its_nearest(embedded):
    engine = embedded(
        "{% if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}"
        "{{ raise_exception('No') }}{% endif %}{{ reasoning_effort }}"
    )
    for asked, given_ in {"low": "low", "high": "xhigh", "max": "xhigh", "minimal": "low"}.items():
        assert engine.render(HI, chat_template_kwargs={"reasoning_effort": asked}) == given_


# Without the tags of any format, which bare text cannot always hold.
TEXT = st.text(st.sampled_from('ab é蜂"\\\n{}[],:1'), max_size=6)
LEAVES = st.sampled_from([
    ({"type": "string"}, TEXT),
    ({"type": "string", "maxLength": 6}, TEXT),
    ({"type": "integer"}, st.integers(-99, 999)),
    ({"type": "integer", "minimum": 1, "maximum": 20}, st.integers(1, 20)),
    ({"type": "number"}, st.sampled_from([0, -1.5, 1e-07, 2e30])),
    ({"type": "boolean"}, st.booleans()),
    ({"enum": ["a", "ab", "é", 1, None]}, st.sampled_from(["a", "ab", "é", 1, None])),
    ({"type": ["string", "null"]}, st.none() | TEXT),
    ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, st.integers(0, 9) | st.just("2 b")),
    ({"type": "object"}, st.dictionaries(st.sampled_from("xy"), st.none() | TEXT)),
    ({"$ref": "#/$defs/tree"}, st.sampled_from([{}, {"left": {"n": 1, "left": {}}, "n": 2}])),
])  # fmt: skip
TREE = {
    "type": "object",
    "properties": {"n": {"type": "integer"}, "left": {"$ref": "#/$defs/tree"}},
}


@st.composite
def objects(draw, members):
    """A schema, and a strategy for its objects, with their keys in any order."""
    fields = draw(st.dictionaries(st.sampled_from(["a", "ab", "b", "c_d"]), members, min_size=1))
    required = [name for name in fields if draw(st.booleans())]
    values = st.fixed_dictionaries(
        {name: fields[name][1] for name in required},
        optional={name: field[1] for name, field in fields.items() if name not in required},
    )
    schema = {"type": "object", "properties": {name: field[0] for name, field in fields.items()}}
    shuffled = values.flatmap(lambda value: st.permutations(list(value.items()))).map(dict)
    return schema | {"required": required}, shuffled


def arrays(members):
    return members.map(lambda m: ({"type": "array", "items": m[0]}, st.lists(m[1], max_size=2)))


ARGUMENTS = objects(
    st.recursive(LEAVES, lambda inner: objects(inner) | arrays(inner), max_leaves=4)
)


def check_round_trip(engine, data):
    schema, values = data.draw(ARGUMENTS)
    schema, call = schema | {"$defs": {"tree": TREE}}, read(**data.draw(values))
    jsonschema.validate(call.arguments, schema)
    # The tool is shown without its schema: some templates cannot print every schema.
    prompt = engine.prepare(HI, tools=TOOLS, reasoning="off")
    before = engine.render(HI, tools=TOOLS, reasoning="off")
    after = engine.render([*HI, *calling(call)], tools=TOOLS, reasoning="off")
    shared = re.sub("<[^<>]*$", "", os.path.commonprefix([before, after]))
    ends = r"<\|(im_end|eot_id|end_of_text|call|observation|role_end|tool_response)\W|</assistant>|<｜end|\[TOOL_RESULTS"
    words = re.split(ends, after.removeprefix(shared))[0].split("</think>")[-1].strip("\n")
    words = words.removesuffix("<|endoftext|>")
    choice = data.draw(st.sampled_from(["auto", "required"]))
    result = engine.generate(
        prompt, tools=[tool("read", schema)], tool_choice=choice, prefer=words, max_tokens=999
    )
    assert (result.tool_calls, result.text, result.warnings) == ([call], words, [])


QUICK = {"deadline": None, "derandomize": True, "suppress_health_check": list(HealthCheck)}


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=12, **QUICK)
@given(st.data())
def test_any_arguments_in_any_order_pass_the_mask(embedded, name, data):
    check_round_trip(embedded(*FORMATS[name]), data)


PUBLISHED = {
    "qwen-json": ["Qwen-Qwen3-0.6B", "Qwen-QwQ-32B", "MiMo-VL", "ibm-granite-granite-4.0", "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"],
    "qwen-xml": ["Qwen3.8", "Qwen3-Coder", "Qwen3.5-0.8B", "Qwen3.5-4B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"],
    "llama3": ["meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.3-70B-Instruct"],
    "smollm3": ["HuggingFaceTB-SmolLM3-3B"],
    "glm": ["GLM-4.6", "Spark2.5", "inclusionai-ling-3.0-flash", "poolside-Laguna-S-2.1", "poolside-Laguna-XS.2"],
    "mistral": ["mistralai-Ministral-3-14B-Reasoning-2512"],
    "mistral-list": ["mistralai-Mistral-Nemo-Instruct-2407"],
}  # fmt: skip


def published(shared, stem):
    if stem.endswith(".gguf"):
        return open_gguf(shared / "fixtures/families" / stem).metadata["tokenizer.chat_template"]
    return (shared / "data/public/templates" / f"{stem}.jinja").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stem"),
    [(name, stems[0]) for name, stems in PUBLISHED.items()]
    + [("qwen-xml", "Qwen3-Coder"), ("gemma4", "gemma4.gguf"), ("harmony", "gpt-oss.gguf")],
)
@settings(max_examples=15, **QUICK)
@given(st.data())
def test_any_arguments_as_a_published_template_writes_them(embedded, shared, name, stem, data):
    engine = embedded(published(shared, stem), FORMATS[name][1])
    assert engine.chat_traits.reply_format == name
    check_round_trip(engine, data)


def as_transformers_renders(source, messages, **variables):
    def tojson(value, **options):
        return json.dumps(value, **{"ensure_ascii": False} | options)

    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = tojson
    source = re.sub(r"(\{%-? *)generation", r"\1if true", source).replace("endgeneration", "endif")
    variables |= {
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>",
        "strftime_now": time.strftime,
    }
    # What llama.cpp passes, and Bee after it.
    variables |= {"enable_thinking": True, "date_string": time.strftime("%d %b %Y")}
    return jinja.from_string(source).render(
        messages=messages, add_generation_prompt=True, **variables
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stem"), [(n, stem) for n, stems in PUBLISHED.items() for stem in stems]
)
def test_the_served_prompt_is_the_published_templates_own(start, shared, name, stem):
    source = published(shared, stem)
    client = start("--chat-template", source)
    assert client.get("/props").json()["chat_template_caps"]["reply_format"] == name
    opening = [{"role": "system", "content": "Be brief."}, *HI]
    for messages, tools in ((opening, []), (opening, TOOLS), ([*opening, *calling(A)], TOOLS)):
        served = client.ask("/apply-template", messages=messages, tools=tools)["prompt"]
        if name == "smollm3" and tools:  # This copy of its template shows neither tools nor calls.
            assert '"name": "read"' in served
        else:
            given_ = tools if tools or "Hermes" in stem else None
            assert served == as_transformers_renders(source.rstrip(), messages, tools=given_)
