"""What Codex, Claude Code and llama-server's own clients send, and expect back."""

import base64
import json

import pytest

from bee_core.testing.tiny_models import write_tiny_model

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
FIND = {"type": "function", "name": "find", "parameters": {"properties": {"q": {"type": "string"}}}}
NOTES = {"type": "namespace", "name": "mcp__notes", "description": "Notes", "tools": [FIND]}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edit files"}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def whole_and_streamed(client, **fields):
    with client.openai.responses.stream(model="m", input="Hi", extra_body=fields) as stream:
        events = list(stream)
    done = [each.item.to_dict() for each in events if each.type == "response.output_item.done"]
    return [client.ask(RESPONSES, input="Hi", **fields)["output"], done], events


def shown(client, path, **body):
    """The prompt that the model got."""
    client.ask(path, **body, max_tokens=1)
    _, _, generation = max(client.server.app.service.latest.values(), key=lambda each: each[0])
    return client.engine.detokenize(generation.prompt.tokens.tolist())


def test_a_namespaces_function_is_offered_called_and_taken_back(client):
    outputs, _ = whole_and_streamed(client, tools=[NOTES], prefer=call("find", q="bees"))
    for (item,) in outputs:
        assert (item["type"], item["name"]) == ("function_call", "find")
        assert (item["namespace"], item["arguments"]) == ("mcp__notes", '{"q": "bees"}')
    result = {"type": "function_call_output", "call_id": item["call_id"], "output": "Two"}
    prompt = shown(client, RESPONSES, input=[*HI, item, result], tools=[NOTES])
    assert call("find", q="bees") in prompt


def test_functions_of_one_name_in_two_namespaces_stay_apart(client):
    tools, words = [NOTES, FIND], call("mcp__notes__find") + call("find")
    first, second = client.ask(RESPONSES, input="Hi", tools=tools, prefer=words)["output"]
    assert (first["name"], first["namespace"]) == ("find", "mcp__notes")
    assert (second["name"], second.get("namespace")) == ("find", None)
    assert call("mcp__notes__find") in shown(client, RESPONSES, input=[*HI, first], tools=tools)


def test_a_custom_tool_takes_bare_text(client):
    patch = '*** Begin Patch\n+"a"\n*** End Patch'
    outputs, events = whole_and_streamed(
        client, tools=[PATCH], prefer=call("apply_patch", input=patch)
    )
    for (item,) in outputs:
        assert (item["type"], item["name"], item["input"]) == (
            "custom_tool_call",
            "apply_patch",
            patch,
        )
    assert [each.delta for each in events if each.type.endswith("input.delta")] == [patch]
    history = [
        *HI,
        {"type": "additional_tools", "role": "developer", "tools": [PATCH]},
        {"type": "web_search_call", "status": "completed"},
        item,
        {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Applied"},
        {"role": "user", "content": [{"type": "input_file", "file_id": "f"}]},
    ]
    prompt = shown(client, RESPONSES, input=history)
    assert all(
        part in prompt for part in ("Edit files", call("apply_patch", input=patch), "Applied")
    )


def test_a_response_that_was_cut_says_so(client):
    fields = {"tools": [FIND], "prefer": "So. " + call("find", q="x" * 99), "max_output_tokens": 60}
    outputs, events = whole_and_streamed(client, **fields)
    for output in outputs:
        assert [item["status"] for item in output] == ["completed", "incomplete"]
    assert (events[-1].type, events[-1].response.status) == ("response.incomplete", "incomplete")
    assert client.ask(RESPONSES, input="Hi", **fields)["status"] == "incomplete"


def test_an_overflow_fails_a_streamed_response_as_codex_expects(client):
    *_, last = client.ask(RESPONSES, input="x" * 5000, stream=True)
    assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    assert "context size" in client.refusal(RESPONSES, input="x" * 5000)


def test_no_block_in_claude_codes_history_fails_later_turns(client):
    data = base64.b64encode(b"not a picture").decode()
    blocks = [
        {"type": "tool_reference", "tool_name": "Read"},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": data},
        },
        {"type": "image", "source": {"type": "base64", "data": data}},
        {"type": "image", "source": {"type": "base64", "data": "#"}},
        {"type": "search_result", "content": [{"type": "text", "text": "Found"}]},
    ]
    used = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "tool_use", "id": "t", "name": "find", "input": {}},
    ]
    messages = [
        *HI,
        {"role": "assistant", "content": used},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "t", "content": blocks}],
        },
    ]
    prompt = shown(client, MESSAGES, messages=messages)
    assert all(part in prompt for part in ("Read", "application/pdf", "An image", "Found"))
    assert (
        "images were left out"
        in client.ask(MESSAGES, messages=messages, max_tokens=1)["warnings"][0]
    )


def test_claude_codes_effort_reaches_the_template(start):
    client = start(
        "--chat-template", "{{ reasoning_effort if reasoning_effort in ['low', 'xhigh'] }}."
    )
    for asked, given in (("low", "low."), ("high", "xhigh.")):
        assert shown(client, MESSAGES, messages=HI, output_config={"effort": asked}) == given


def test_a_files_second_template_serves_requests_with_tools(start, with_template, tmp_path):
    metadata = {"tokenizer.chat_template.tool_use": with_template("xml").engine.chat_template}
    client = start(model=write_tiny_model(tmp_path / "two.gguf", metadata=metadata))
    for served, tools in ((with_template("xml"), [FIND]), (with_template(""), [])):
        fields = {"messages": HI, "tools": tools}
        assert client.ask("/apply-template", **fields) == served.ask("/apply-template", **fields)


@pytest.mark.parametrize(("path", "field"), [(RESPONSES, "input"), (MESSAGES, "messages")])
def test_extra_params_are_part_of_the_request(client, path, field):
    assert "Merged" in str(client.ask(path, **{field: HI}, extra_params={"prefer": "Merged"}))


def test_input_tokens_are_counted(client):
    count = client.chat(max_tokens=1)["usage"]["prompt_tokens"]
    assert client.ask("/chat/completions/input_tokens", messages=HI)["input_tokens"] == count
    assert client.ask("/v1/responses/input_tokens", input=HI)["input_tokens"] == count


def test_a_final_message_is_continued_on_request(client):
    messages = [*HI, {"role": "assistant", "content": "It is"}]
    fields = {"messages": messages, "add_generation_prompt": False}
    assert client.ask("/apply-template", **fields)["prompt"].endswith("It is<|im_end|>\n")
    assert client.ask("/apply-template", **fields, continue_final_message=True)["prompt"].endswith(
        "It is"
    )


@pytest.mark.parametrize(("path", "field"), [(RESPONSES, "input"), ("/completion", "prompt")])
def test_progress_starts_from_the_cache(client, path, field):
    events = client.ask(path, **{field: "Go"}, stream=True, return_progress=True, max_tokens=1)
    first, *_, last = (event for event in events if "prompt_progress" in event)
    assert first["prompt_progress"]["processed"] == first["prompt_progress"]["cache"]
    assert last["prompt_progress"]["processed"] == last["prompt_progress"]["total"]
    assert "timings" in first
    progress = [
        slot["next_token"][0] for slot in client.get("/slots").json() if "next_token" in slot
    ]
    assert {(each["n_remain"], each["n_decoded"]) for each in progress} == {(-1, 0)}
