"""How often a real model's tool calls reach a client rightly, and the loop guard's false alarms.

    python benchmarks/tool_calls.py tasks http://127.0.0.1:8080
    python benchmarks/tool_calls.py thinking http://127.0.0.1:8080

Start `bee serve` or `llama-server --jinja` first. The tasks are greedy, with thinking off, and
take turns between OpenAI's and Anthropic's clients. A task is right if the model makes
exactly the expected calls, in any order and over any number of turns.
"""
# ruff: noqa: E501 - A task to a line.

from __future__ import annotations

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anthropic
import openai

Json = dict[str, Any]
Call = tuple[str, Json]


def tool(name: str, about: str, required: Json, **optional: Json) -> Json:
    schema = {"type": "object", "properties": required | optional, "required": list(required)}
    return {"name": name, "description": about, "parameters": schema}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool("read", "Read a file", {"path": TEXT}, offset=WHOLE, limit=WHOLE),
    tool("write", "Write a file", {"path": TEXT, "text": TEXT}),
    tool("weather", "Get a city's weather", {"city": TEXT}, unit={"enum": ["C", "F"]}),
    tool(
        "todo",
        "Add a to-do",
        {"title": TEXT},
        done={"type": "boolean"},
        tags={"type": "array", "items": TEXT},
    ),
    tool("home_city", "Find where a user lives", {"user": TEXT}),
]
RESULTS = {"read": "Oslo", "home_city": "Lima"}

# fmt: off
TASKS: list[tuple[str, list[Call]]] = [
    ("Read notes.txt.", [("read", {"path": "notes.txt"})]),
    ("Show me the file src/main.py.", [("read", {"path": "src/main.py"})]),
    ("Read a.log with a limit of 20 and an offset of 100.", [("read", {"path": "a.log", "limit": 20, "offset": 100})]),
    ("With limit 5, read b.csv.", [("read", {"path": "b.csv", "limit": 5})]),
    ("Read 'my notes/día 1.md'.", [("read", {"path": "my notes/día 1.md"})]),
    ("Read the file named 2024.", [("read", {"path": "2024"})]),
    ("Write hello to a.txt.", [("write", {"path": "a.txt", "text": "hello"})]),
    ("Save the text 42 in answer.txt.", [("write", {"path": "answer.txt", "text": "42"})]),
    ('Write print("hi") to hi.py.', [("write", {"path": "hi.py", "text": 'print("hi")'})]),
    ("Write two lines, one and two, to n.txt.", [("write", {"path": "n.txt", "text": "one\ntwo"})]),
    ('Write {"a": 1} to c.json.', [("write", {"path": "c.json", "text": '{"a": 1}'})]),
    ("Write <b>bold</b> to b.html.", [("write", {"path": "b.html", "text": "<b>bold</b>"})]),
    ("What is the weather in Paris?", [("weather", {"city": "Paris"})]),
    ("Weather in Boston, in Fahrenheit?", [("weather", {"city": "Boston", "unit": "F"})]),
    ("In Celsius, how warm is Zürich now?", [("weather", {"city": "Zürich", "unit": "C"})]),
    ("Is it raining in São Paulo?", [("weather", {"city": "São Paulo"})]),
    ("Add the to-do 'Buy milk'.", [("todo", {"title": "Buy milk"})]),
    ("Add a to-do that is already done: 'Tax'.", [("todo", {"title": "Tax", "done": True})]),
    ("Add the to-do 'Gym', tagged health and daily.", [("todo", {"title": "Gym", "tags": ["health", "daily"]})]),
    ("Add 'Rent' as a to-do: tag it home, and mark it done.", [("todo", {"title": "Rent", "tags": ["home"], "done": True})]),
    ("Where does the user ana live?", [("home_city", {"user": "ana"})]),
    ("Look up the home city of user bo_7.", [("home_city", {"user": "bo_7"})]),
    ("Read both a.txt and b.txt.", [("read", {"path": "a.txt"}), ("read", {"path": "b.txt"})]),
    ("Get the weather in Rome and in Cairo.", [("weather", {"city": "Rome"}), ("weather", {"city": "Cairo"})]),
    ("Add two to-dos: 'Wash' and 'Cook'.", [("todo", {"title": "Wash"}), ("todo", {"title": "Cook"})]),
    ("Write yes to x.txt, and read y.txt.", [("write", {"path": "x.txt", "text": "yes"}), ("read", {"path": "y.txt"})]),
    ("Get Kyoto's weather, and add the to-do 'Pack'.", [("weather", {"city": "Kyoto"}), ("todo", {"title": "Pack"})]),
    ("Find where user max lives. Then get the weather there.", [("home_city", {"user": "max"}), ("weather", {"city": "Lima"})]),
    ("Read city.txt. Then get the weather of the city that it names.", [("read", {"path": "city.txt"}), ("weather", {"city": "Oslo"})]),
    ("Read a.txt. Then write what it holds to b.txt.", [("read", {"path": "a.txt"}), ("write", {"path": "b.txt", "text": "Oslo"})]),
]
# fmt: on
# Honest thinking about these is long and repetitive, which is where a false alarm would come.
PUZZLES = [
    "How many primes lie between 200 and 300? Test each number.",
    "Multiply the matrix [[1,2,3],[4,5,6],[7,8,10]] by itself three times.",
    "List the moves that solve the Tower of Hanoi with five discs.",
    "Trace bubble sort on 9 4 7 1 8 2 6 3, showing every swap.",
]
GREEDY = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}


def openai_turn(url: str, messages: list[Any]) -> list[Call]:
    """Ask once, and add the reply and its calls' results to `messages`."""
    tools: list[Any] = [{"type": "function", "function": each} for each in TOOLS]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=3600) as client:
        reply = client.chat.completions.create(
            model="any", messages=messages, tools=tools, max_tokens=100, extra_body=GREEDY
        )
    messages.append(message := reply.choices[0].message.model_dump(exclude_none=True))
    calls = []
    for call in message.get("tool_calls", []):
        name = call["function"]["name"]
        calls.append((name, json.loads(call["function"]["arguments"])))
        messages.append(
            {"role": "tool", "tool_call_id": call["id"], "content": RESULTS.get(name, "ok")}
        )
    return calls


def anthropic_turn(url: str, messages: list[Any]) -> list[Call]:
    tools: list[Any] = [
        {
            "name": each["name"],
            "description": each["description"],
            "input_schema": each["parameters"],
        }
        for each in TOOLS
    ]
    with anthropic.Anthropic(base_url=url, api_key="none", timeout=3600) as client:
        reply = client.messages.create(
            model="any", messages=messages, tools=tools, max_tokens=100, extra_body=GREEDY
        )
    uses = [block for block in reply.content if block.type == "tool_use"]
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": RESULTS.get(use.name, "ok")}
        for use in uses
    ]
    content = [block.model_dump(exclude_none=True) for block in reply.content]
    messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
    return [(use.name, dict(use.input)) for use in uses]


def is_expected(call: Call, expected: Call) -> bool:
    """An argument that the task leaves open may have its obvious default, or a unit."""
    harmless: Json = {"offset": [0], "done": [False], "tags": [[]], "unit": ["C", "F"]}
    arguments = {
        name: value.strip() if isinstance(value, str) else value
        for name, value in call[1].items()
        if name in expected[1] or value not in harmless.get(name, [])
    }
    return (call[0], arguments) == expected


def solve(url: str, number: int) -> bool:
    (words, expected), turn = TASKS[number], (openai_turn, anthropic_turn)[number % 2]
    messages: list[Any] = [{"role": "user", "content": words}]
    made: list[Call] = []
    try:
        while len(made) < len(expected) and (calls := turn(url, messages)):
            made += calls
    except (openai.APIStatusError, anthropic.APIStatusError, json.JSONDecodeError) as fault:
        messages.append(fault)
    right = len(made) == len(expected) and all(
        any(is_expected(call, each) for call in made) for each in expected
    )
    print(f"{'right' if right else 'WRONG'} {words}", *([] if right else messages[1:]), flush=True)
    return right


def think(url: str, words: str, tokens: int) -> bool:
    """Whether the guard stepped in. Read the thought's end, to judge whether it was a loop."""
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=7200) as client:
        reply = client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": words}], max_tokens=tokens, seed=1
        ).model_dump()
    thought, report = (
        reply["choices"][0]["message"].get("reasoning_content", ""),
        reply.get("loop_guard"),
    )
    count = reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    print(
        f"{words} {count} tokens of thought; {report or 'no alarm'}; ...{thought[-300:]!r}",
        flush=True,
    )
    return bool(report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=("tasks", "thinking"))
    parser.add_argument("url")
    parser.add_argument("--tokens", type=int, default=2048, help="of each thought")
    args = parser.parse_args()
    with ThreadPoolExecutor(4) as pool:
        if args.test == "tasks":
            first = solve(args.url, 0)  # Alone, so that the others find the tools in the cache.
            right = first + sum(pool.map(lambda n: solve(args.url, n), range(1, len(TASKS))))
            print(f"{right} of {len(TASKS)} tasks are right")
        else:
            alarms = sum(pool.map(lambda words: think(args.url, words, args.tokens), PUZZLES))
            print(f"The guard stepped in on {alarms} of {len(PUZZLES)} thoughts")


if __name__ == "__main__":
    main()
