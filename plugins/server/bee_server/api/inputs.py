"""Fields of a request that several dialects share."""

from __future__ import annotations

from bee_core import Engine, RequestError

from ..fields import Fields
from ..task import Chat, Task, Tool


def with_extra_params(body: Fields) -> Fields:
    """llama-server's way to pass its own fields through a client that would refuse them."""
    return Fields(body.values | body.child("extra_params").values)


def read_prompts(engine: Engine, body: Fields) -> list[list[int]]:
    """Text, ids, a mixture of the two, an object with text, or an array of such prompts."""
    given = body.raw("prompt")
    if given is None:
        body.need("prompt", str)
    several = isinstance(given, list) and given and not any(type(each) is int for each in given)
    prompts = []
    for prompt in given if several else [given]:
        tokens: list[int] = []
        for part in prompt if isinstance(prompt, list) else [_unwrapped(prompt)]:
            if type(part) is int:
                tokens.append(part)
            elif isinstance(part, str):
                tokens += engine.tokenize(part, add_special=not tokens)
            else:
                raise body.fault("prompt", "text, token ids, or an array of prompts")
        prompts.append(tokens)
    return prompts


def _unwrapped(prompt: object) -> object:
    if not isinstance(prompt, dict):
        return prompt
    fields = Fields(prompt, "prompt")
    if fields.raw("multimodal_data"):
        raise RequestError("This route takes no images. Send them to /v1/chat/completions.")
    return fields.need("prompt_string", str)


def read_tool_choice(chat: Chat, body: Fields) -> None:
    """OpenAI's, with the name either beside the type or under `function`."""
    chat.parallel_calls = body.flag("parallel_tool_calls")
    if isinstance(body.raw("tool_choice"), dict):
        choice = body.child("tool_choice")
        choice.word("type", ("function", "custom"), "function")
        named = choice.child("function") if "function" in choice else choice
        chat.tool_choice, chat.named_tool = "required", named.need("name", str)
    elif (word := body.word("tool_choice", ("auto", "required", "none"), "auto")) != "auto":
        chat.tool_choice = "required" if word == "required" else "none"


def read_format(task: Task, wanted: Fields) -> None:
    """OpenAI's `response_format`, with the schema either beside the type or under it."""
    if wanted.word("type", ("text", "json_object", "json_schema"), "text") != "text":
        holder = wanted.child("json_schema") if "json_schema" in wanted else wanted
        task.schema = holder.get("schema", {"type": "object"})
        task.strict = holder.get("strict", False)


def read_function(tool: Fields) -> Tool:
    tool.word("type", ("function",), "function")
    return Tool.read(tool.child("function") if "function" in tool else tool)
