"""Grammars and budgets. The model is random, so whatever is right in a reply was enforced."""

import json
import re

import jsonschema
import numpy as np
import pytest

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
ORDER = {
    "type": "object",
    "$defs": {"Size": {"enum": ["small", "large"]}},
    "properties": {
        "size": {"$ref": "#/$defs/Size"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "hot": {"type": "boolean"},
        "extras": {"type": "array", "items": {"$ref": "#/$defs/Size"}, "maxItems": 2},
        "cup": {"type": "string", "enum": ["1", "2"]},
        "spoons": {"$ref": "#/properties/count"},
    },
    "required": ["size", "count", "hot", "extras", "cup", "spoons"],
}
AS_ORDER = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}}


def tool(name, schema=ORDER, **more):
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


def message(reply):
    return reply["choices"][0]["message"]


def check_order(text):
    jsonschema.validate(json.loads(text), ORDER | {"additionalProperties": False})


@pytest.mark.parametrize("template", ["json", "xml", "bare", ""])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "tea"}}])
def test_a_required_call_fits_its_schema(with_template, template, choice):
    for seed in range(3):
        reply = with_template(template).chat(
            tools=[tool("coffee"), tool("tea")], tool_choice=choice, parallel_tool_calls=False,
            thinking_budget_tokens=5, seed=seed, max_tokens=999,
        )  # fmt: skip
        (call,) = message(reply)["tool_calls"]
        assert call["function"]["name"] in (("tea", "coffee") if choice == "required" else ("tea",))
        check_order(call["function"]["arguments"])
        assert (message(reply)["content"], reply["choices"][0]["finish_reason"]) == (
            "",
            "tool_calls",
        )


LIMITED = {
    "short": {"type": "string", "maxLength": 3},
    "exact": {"type": "string", "minLength": 5, "maxLength": 5},
    "nothing": {"type": "string", "maxLength": 0},
    "code": {"type": "string", "pattern": r"^[A-C]{2}/\d\d$|^none$"},
    "holds": {"type": "string", "pattern": r"b[|(]e\$", "maxLength": 6},
    "either": {"anyOf": [{"$ref": "#/properties/code"}, {"type": "null"}]},
}


@pytest.mark.parametrize("template", ["json", "xml"])
@pytest.mark.parametrize("seed", range(3))
def test_strings_keep_their_lengths_and_patterns(with_template, template, seed):
    schema = {"properties": LIMITED, "required": list(LIMITED)}
    reply = with_template(template).chat(
        tools=[tool("f", schema, strict=True)], tool_choice="required", parallel_tool_calls=False,
        reasoning="off", seed=seed,
    )  # fmt: skip
    (call,) = message(reply)["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


def test_an_xml_string_may_end_only_within_its_lengths(with_template):
    schema = {"properties": {"a": {"type": "string", "minLength": 1, "maxLength": 2000}}}
    body = {"tools": [tool("f", schema)], "tool_choice": "required", "reasoning": "off"}
    client = with_template("xml")

    def allowed(text):
        script = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n"
        scripted = {"messages": HI, "script": f"{script}</tool_call>"}
        return client.post(CHAT, json=body | scripted).is_success

    # In turn, since a reply that breaks a grammar must not spoil it for the next.
    texts = ["", "a\n<b>\n", "a" * 2001, "a"]
    assert [allowed(text) for text in texts] == [False, True, False, True]


def test_a_call_that_the_model_begins_is_finished_properly(client):
    fields = {"tools": [tool("tea")], "parallel_tool_calls": False, "seed": 1}
    assert "tool_calls" not in message(client.chat(**fields, max_tokens=20))
    begun = '<tool_call>{"name": "tea", "arguments": {'
    (call,) = message(client.chat(**fields, prefer=begun))["tool_calls"]
    check_order(call["function"]["arguments"])


def test_tool_choice_none_calls_nothing(client):
    script = '<tool_call>{"name": "tea", "arguments": {}}</tool_call>'
    reply = client.chat(tools=[tool("tea")], tool_choice="none", script=script)
    assert message(reply) == {"role": "assistant", "content": script}


def test_a_call_that_breaks_its_grammar_is_not_lost(client):
    script = '<tool_call>{"name": "juice", "arguments": {"ice": 1}}</tool_call>'
    (call,) = message(client.chat(tools=[tool("tea")], script=script))["tool_calls"]
    assert call["function"] == {"name": "juice", "arguments": '{"ice": 1}'}


@pytest.mark.parametrize("template", ["json", "xml"])
def test_a_schema_binds_the_answer_and_not_the_thought(with_template, template):
    client = with_template(template)
    bias = {"<think>": 100} if template == "json" else {}
    reply = client.chat(response_format=AS_ORDER, thinking_budget_tokens=9, logit_bias=bias, seed=1)
    assert message(reply)["reasoning_content"]
    check_order(message(reply)["content"])


def test_a_schema_in_every_dialect(client):
    wanted = {"type": "json_schema", "schema": ORDER}
    fields = {"seed": 1, "max_tokens": 400, "reasoning": "off"}
    check_order(client.ask("/completion", prompt="a", json_schema=ORDER, **fields)["content"])
    reply = client.ask("/v1/messages", messages=HI, output_config={"format": wanted}, **fields)
    check_order(reply["content"][0]["text"])
    reply = client.ask("/v1/responses", input="Hi", text={"format": wanted}, **fields)
    check_order(reply["output"][0]["content"][0]["text"])


def test_with_tools_and_a_schema_the_reply_is_one_or_the_other(client):
    fields = {"tools": [tool("tea")], "response_format": AS_ORDER, "parallel_tool_calls": False}
    check_order(message(client.chat(**fields, logit_bias={"{": 100}, seed=1))["content"])
    assert message(client.chat(**fields, logit_bias={"<tool_call>": 100}, seed=1))["tool_calls"]


@pytest.mark.parametrize(("mark", "ending"), [("", "\n"), ("\ufeff", " \r\n"), ("", "\r")])
def test_gbnf_as_people_save_it(client, mark, ending):
    lines = [
        "root ::= word (",
        '"," word){2}',
        "# A comment",
        'word ::= [a-c]{2,3} | "蜂"',
        " ",
        "",
    ]
    grammar = mark + ending.join(lines)
    reply = client.ask("/completion", prompt="a", grammar=grammar, seed=1)
    assert re.fullmatch(r"([a-c]{2,3}|蜂)(,([a-c]{2,3}|蜂)){2}", reply["content"])
    assert reply["stop_type"] == "eos"
    for broken in ("root ::= (", "root ::= missing", "start: %nonsense"):
        assert "grammar" in client.refusal("/completion", prompt="a", grammar=broken)


@pytest.mark.parametrize(("links", "status"), [(254, 200), (5000, 400)])
def test_long_chains_of_rules_cannot_overflow_the_stack(client, links, status):
    def nested(schema):
        for _ in range(13):
            schema = {"items": schema}
        return schema

    chain = {f"d{n}": nested({"$ref": f"#/$defs/d{n + 1}"}) for n in range(links)}
    rules = "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(links))
    for field in (
        {"json_schema": {"$defs": chain | {f"d{links}": {}}, "$ref": "#/$defs/d0"}},
        {"grammar": f'root ::= r0\n{rules}r{links} ::= "b"'},
    ):
        reply = client.post("/completion", json={"prompt": "a", "n_predict": 2, **field})
        assert reply.status_code == status, reply.text


@pytest.mark.parametrize("template", ["json", "xml", "bare"])
def test_sixty_tools_with_long_strings(start, tiny_path, template):
    long = {"type": "string", "maxLength": 65536}
    mail = {"type": "string", "format": "postal", "pattern": r"^(?!\.)\S+$"}
    size = {"type": "number", "maximum": 1.7976931348623157e308, "multipleOf": 1e-20}
    rest = {"to": mail, "size": size, "tags": {"type": "array", "uniqueItems": True}}
    tools = [
        tool(f"t{n}", {"properties": {"text": long, f"f{n}": long, **rest}, "required": ["text"]})
        for n in range(60)
    ]
    script = {
        "json": '<tool_call>\n{"name": "t59", "arguments": {"text": "a\\nb"}}\n</tool_call>',
        "xml": "</think>\n\n<tool_call>\n<function=t59>\n<parameter=text>\na\nb\n</parameter>\n"
        "</function>\n</tool_call>",
        "bare": '{"name": "t59", "parameters": {"text": "a\\nb"}}',
    }[template]
    # The tools' text is left out of the prompt, which a tiny vocabulary would make very long.
    source = start(model=tiny_path(template)).engine.chat_template
    client = start("--chat-template", source.replace("tool | tojson", "tool.function.description"))
    (call,) = message(client.chat(tools=tools, tool_choice="required", script=script))["tool_calls"]
    assert call["function"] == {"name": "t59", "arguments": '{"text": "a\\nb"}'}


def test_a_rejected_schema_names_the_tool_and_the_field(client):
    def refusal(field, **more):
        schema = {"properties": {"ok": {}, "edits": {"items": {"properties": {"old": field}}}}}
        return client.refusal(CHAT, messages=HI, tools=[tool("tea"), tool("edit", schema, **more)])

    assert re.search(r"'edit'.*'edits\.old'.*strng", refusal({"type": "strng"}))
    assert re.search(r"'edit'.*'edits\.old'.*unique", refusal({"uniqueItems": True}, strict=True))
    assert "'juice'" in client.refusal(CHAT, messages=HI, tool_choice={"name": "juice"})


def test_speculation_goes_on_inside_a_call_and_changes_nothing(start, tiny_path):
    pytest.importorskip("bee_spec_copyspec")
    text = " ".join(f"line{number}" for number in range(40))
    tools = [tool("write", {"properties": {"text": {"const": text}}, "required": ["text"]})]
    client = start("--spec-type", "copyspec", "--no-spec-dm-adaptive", model=tiny_path("json"))
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    fields["reasoning"] = "off"
    fast, plain = client.chat(**fields), client.chat(**fields, **{"speculative.n_max": 0})
    calls = [message(reply)["tool_calls"][0]["function"] for reply in (fast, plain)]
    assert calls[0] == calls[1]
    assert json.loads(calls[0]["arguments"]) == {"text": text}
    assert "draft_n" not in plain["timings"]
    assert fast["timings"]["verify_steps"] < plain["timings"]["verify_steps"] / 2


@pytest.mark.parametrize("budget", [0, 7])
def test_a_thought_is_closed_at_its_budget(start, tiny_path, budget):
    flags = ("--reasoning-budget", budget, "--reasoning-budget-message", "Enough.")
    reply = start(*flags, model=tiny_path("xml")).chat(max_tokens=30, logit_bias={"z": 100})
    assert message(reply)["reasoning_content"] == "z" * budget + "Enough."
    assert message(reply)["content"] == "z" * (30 - budget - len("Enough.\n") - 1)


@pytest.mark.parametrize(
    "off",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"reasoning": "off"},
    ],
)
def test_thinking_can_be_turned_off(with_template, off):
    assert message(with_template("xml").chat(script="a"))["reasoning_content"] == "a"
    assert message(with_template("xml").chat(script="a", **off))["content"] == "a"


@pytest.mark.parametrize(
    ("form", "content", "thought"),
    [("none", "<think>a</think> b", None), ("deepseek-legacy", "<think>a</think>b", "a")],
)
def test_reasoning_formats(client, form, content, thought):
    fields = {"script": "<think>a</think> b", "reasoning_format": form}
    whole = message(client.chat(**fields))
    assert (whole["content"], whole.get("reasoning_content")) == (content, thought)
    deltas = [each["choices"][0]["delta"] for each in client.chat(**fields, stream=True)[:-1]]
    assert "".join(delta.get("content") or "" for delta in deltas) == content


def test_the_loop_guard_says_what_it_did(with_template):
    pytest.importorskip("bee_guard_reasoning")
    small = {"min_tokens": 64, "min_coverage": 48, "window": 96, "max_period": 8}
    fields = {f"reasoning_loop_{name}": value for name, value in small.items()}
    fields |= {"logit_bias": {"z": 100}}
    client = with_template("xml")
    reply = client.chat(**fields, max_tokens=80)
    assert message(reply) == {
        "role": "assistant",
        "content": "z" * 14,
        "reasoning_content": "z" * 64,
    }
    assert reply["loop_guard"]["action"] == "force-close"
    reply = client.ask("/completion", prompt="<think>", **fields, reasoning_loop_guard="stop")
    assert (reply["stop_type"], reply["stop_detail"]) == ("limit", "loop_guard")
    assert (reply["reasoning_tokens"], reply["loop_guard"]["reason"]) == (64, "periodic_tail")
    assert "window" in client.refusal("/completion", prompt="a", reasoning_loop_window=5)


def test_logprobs_are_the_models_own(client):
    reply = client.chat(max_tokens=3, logprobs=True, top_logprobs=2, seed=1)
    entries = reply["choices"][0]["logprobs"]["content"]
    tokens = client.engine.prepare(HI).tokens.tolist() + [entry["id"] for entry in entries]
    logits = client.engine.logits(tokens)[-4:-1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    for entry, row in zip(entries, expected, strict=True):
        assert entry["logprob"] == pytest.approx(row[entry["id"]], abs=1e-4)
        assert [top["id"] for top in entry["top_logprobs"]] == np.argsort(-row)[:2].tolist()
    chunks = client.chat(max_tokens=3, logprobs=True, top_logprobs=2, seed=1, stream=True)[:-1]
    streamed = [e for c in chunks for e in c["choices"][0].get("logprobs", {}).get("content", [])]
    assert streamed == entries


def test_a_time_limit_ends_the_reply_at_a_line(client):
    fields = {"pause": 0.005, "t_max_predict_ms": 1, "logit_bias": {"\n": 99}}
    reply = client.ask("/completion", prompt="a", **fields)
    assert (reply["content"], reply["stop_detail"]) == ("\n\n", "time_limit")
