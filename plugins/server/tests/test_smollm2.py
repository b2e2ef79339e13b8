"""The official clients against a real model."""

import json

import pydantic
import pytest

pytestmark = pytest.mark.slow

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Rome?"}]


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)


FUNCTION = {"name": "get_weather", "parameters": Place.model_json_schema()}
GREEDY = {"model": "m", "extra_body": {"temperature": 0}}


def test_openai_chat(smol):
    completions, fields = smol.openai.chat.completions, GREEDY | {"max_completion_tokens": 60}
    whole = completions.create(messages=CAPITAL, **fields).choices[0]
    chunks = completions.create(messages=CAPITAL, **fields, stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == whole.message.content
    assert "Paris" in whole.message.content

    parsed = completions.parse(messages=CAPITAL, **fields, response_format=Place)
    with completions.stream(messages=CAPITAL, **fields, response_format=Place) as stream:
        streamed = stream.get_final_completion()
    assert parsed.choices[0].message.parsed == streamed.choices[0].message.parsed
    assert "Paris" in parsed.choices[0].message.parsed.city

    fields["tools"] = [{"type": "function", "function": FUNCTION}]
    called = completions.create(messages=WEATHER, **fields, tool_choice="required")
    with completions.stream(messages=WEATHER, **fields, tool_choice="required") as stream:
        streamed = stream.get_final_completion()
    for reply in (called, streamed):
        (call,) = reply.choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Rome"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    later = completions.create(messages=[*WEATHER, called.choices[0].message, result], **fields)
    assert later.usage.prompt_tokens_details.cached_tokens > 0


def test_openai_responses(smol):
    responses, fields = smol.openai.responses, GREEDY | {"max_output_tokens": 60}
    with responses.stream(input=CAPITAL, **fields) as stream:
        streamed = stream.get_final_response()
    assert streamed.output_text == responses.create(input=CAPITAL, **fields).output_text
    assert "Paris" in responses.parse(input=CAPITAL, **fields, text_format=Place).output_parsed.city
    tools = [{"type": "function", **FUNCTION}]
    (call,) = responses.create(input=WEATHER, **fields, tools=tools, tool_choice="required").output
    assert json.loads(call.arguments) == {"city": "Rome"}


def test_anthropic_messages(smol):
    messages = smol.anthropic.messages

    def both(**fields):
        with messages.stream(**GREEDY, max_tokens=60, **fields) as stream:
            (streamed,) = stream.get_final_message().content
        (whole,) = messages.create(**GREEDY, max_tokens=60, **fields).content
        return whole, streamed

    whole, streamed = both(messages=CAPITAL)
    assert whole.text == streamed.text
    assert "Paris" in whole.text
    wanted = {"format": {"type": "json_schema", "schema": FUNCTION["parameters"]}}
    for block in both(messages=CAPITAL, output_config=wanted):
        assert "Paris" in Place.model_validate_json(block.text).city
    tools = [{"name": "get_weather", "input_schema": FUNCTION["parameters"]}]
    for block in both(messages=WEATHER, tools=tools, tool_choice={"type": "any"}):
        assert (block.name, block.input) == ("get_weather", {"city": "Rome"})


def test_five_turns_each_read_only_the_last_exchange(smol):
    messages, earlier = [], 0
    for country in ("France", "Italy", "Spain", "Japan", "Peru"):
        messages.append({"role": "user", "content": f"What is the capital of {country}?"})
        warm, cold = (
            smol.chat(messages=messages, seed=1, max_tokens=12, cache_prompt=reuse)
            for reuse in (True, False)
        )
        assert warm["choices"] == cold["choices"]
        assert warm["timings"]["cache_n"] >= earlier - 5  # The header of the last reply.
        messages.append(warm["choices"][0]["message"])
        earlier = warm["usage"]["prompt_tokens"]
