"""The official clients, against scripted replies."""

import json

import anthropic
import openai
import pytest

HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": CITY}
CALLS = {
    "json": '<tool_call>\n{"name": "weather", "arguments": {"city": "CITY"}}\n</tool_call>',
    "xml": "<tool_call>\n<function=weather>\n<parameter=city>\nCITY\n</parameter>\n</function>\n"
    "</tool_call>",
}
ARGUMENTS = [{"city": "東京 🐝"}, {"city": "Köln"}]


@pytest.fixture(params=CALLS)
def scripted(request, with_template):
    """A server, and a reply with a thought, some text and two calls, made a byte at a time."""
    calls = "\n".join(CALLS[request.param].replace("CITY", each["city"]) for each in ARGUMENTS)
    script = "<think>\n" * (request.param == "json") + f"Hm…\n</think>\n\nLet me see.\n\n{calls}"
    return with_template(request.param), {"model": "m", "extra_body": {"script": script}}


def test_openai_chat_whole_and_streamed(scripted):
    client, fields = scripted
    fields |= {"messages": HI, "tools": [{"type": "function", "function": FUNCTION}]}
    completions = client.openai.chat.completions
    with completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    whole = completions.create(**fields)
    for reply in (whole, streamed):
        choice, message = reply.choices[0], reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm…", "Let me see.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
        assert len({call.id for call in message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"
        details = reply.usage.completion_tokens_details
        assert details.reasoning_tokens + details.visible_tokens == reply.usage.completion_tokens
    openai.types.chat.ChatCompletion.model_validate(whole.model_dump())


def test_openai_responses_whole_and_streamed(scripted):
    client, fields = scripted
    fields |= {"input": "Hi", "tools": [{"type": "function", **FUNCTION}, {"type": "web_search"}]}
    with client.openai.responses.stream(**fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    whole = client.openai.responses.create(**fields)
    for thought, text, *calls in (whole.output, stream.get_final_response().output, done):
        assert (thought.content[0].text, text.content[0].text) == ("Hm…", "Let me see.")
        assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
        for call in whole.output[2:]
    ]
    fields["input"] = [*HI, *whole.output, *results]
    assert client.openai.responses.create(**fields).usage.input_tokens > whole.usage.input_tokens


def test_anthropic_whole_and_streamed(scripted):
    client, fields = scripted
    tools = [{"name": "weather", "input_schema": CITY}]
    fields |= {"messages": HI, "tools": tools, "max_tokens": 999}
    with client.anthropic.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    counted = client.anthropic.messages.count_tokens(model="m", messages=HI, tools=tools)
    for message in (client.anthropic.messages.create(**fields), streamed):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text) == ("Hm…", "Let me see.")
        assert [call.input for call in calls] == ARGUMENTS
        assert message.stop_reason == "tool_use"
        usage = message.usage
        assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain"} for call in calls]
    turn = [
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": results},
    ]
    later = client.anthropic.messages.create(**fields | {"messages": HI + turn})
    assert later.usage.cache_read_input_tokens > 0


def test_a_call_that_is_cut_off_does_not_pass_for_whole(client):
    fields = {"messages": HI, "max_tokens": 50, "script": CALLS["json"].replace("CITY", "x" * 99)}
    message = client.ask(
        "/v1/messages", tools=[{"name": "weather", "input_schema": CITY}], **fields
    )
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {})
    assert client.chat(tools=[FUNCTION], **fields)["choices"][0]["finish_reason"] == "length"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_text_completions_whole_and_streamed(client):
    fields = {"model": "m", "prompt": ["One", "Two"], "max_tokens": 6, "n": 2, "seed": 1}
    whole = client.openai.completions.create(**fields, logprobs=2)
    texts = [""] * 4
    for chunk in client.openai.completions.create(**fields, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]
    assert len(set(texts)) == 4
    assert chunk.usage.completion_tokens == whole.usage.completion_tokens == 24
    assert len(whole.choices[0].logprobs.token_logprobs) == 6


def test_errors_reach_each_client_as_its_own_exception(client):
    long = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "x" * 5000}]}
    with pytest.raises(openai.BadRequestError, match="exceeds the available context size"):
        client.openai.chat.completions.create(**long, stream=True)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 50\d\d tokens >"):
        client.anthropic.messages.create(**long)
    failing = long | {"messages": HI, "stream": True, "extra_body": {"script": "raise"}}
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(client.openai.chat.completions.create(**failing))
    with pytest.raises(anthropic.APIError, match="ZeroDivisionError"):
        list(client.anthropic.messages.create(**failing))


def test_the_model_list(client):
    assert [model.id for model in client.openai.models.list()] == ["tiny.gguf"]
