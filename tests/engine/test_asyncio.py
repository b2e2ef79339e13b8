"""`agenerate` and `astream`, and the typed options."""

import asyncio
import inspect

import pytest

from bee_core import Engine, GenerateOptions, LoadOptions, RequestError
from bee_core.plugins.registry import Registry


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine.load(tiny("llama"), backend="cpu", threads=1, parallel=2) as engine:
        yield engine


def test_many_tasks_get_the_replies_that_generate_gives(engine):
    async def streamed(seed):
        stream = engine.astream("One", seed=seed, max_tokens=9)
        text = "".join([piece.text async for piece in stream])
        assert stream.result.text == text
        return text

    async def main():
        whole = [engine.agenerate("One", seed=seed, max_tokens=9) for seed in range(9)]
        results = await asyncio.gather(*whole, *map(streamed, range(9)))
        return [result.text for result in results[:9]], results[9:]

    expected = [engine.generate("One", seed=seed, max_tokens=9).text for seed in range(9)]
    assert asyncio.run(main()) == (expected, expected)


@pytest.mark.parametrize("tokens_first", [0, 3])
def test_cancelling_a_task_cancels_its_request(engine, tokens_first):
    seen = []

    async def main():
        task = asyncio.create_task(engine.agenerate("One", listener=seen.append))
        await asyncio.sleep(0)
        while len(seen) < tokens_first:
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert seen[-1].result.stop_type == "cancelled"
    assert (engine.usage().running, engine.usage().waiting) == (0, 0)


def test_closing_a_stream_cancels_its_request(engine):
    async def main():
        stream = engine.astream("One")
        await anext(stream)
        await stream.aclose()
        return stream.result

    assert asyncio.run(main()).stop_type == "cancelled"


def test_a_refusal_reaches_the_task(engine):
    with pytest.raises(RequestError, match="top_p"):
        asyncio.run(engine.agenerate("One", top_p=7))


def test_the_typed_options_are_the_real_ones():
    options = Registry.discover(installed=False).options.values()
    keywords = set(inspect.signature(Engine.submit).parameters) - {"self", "prompt", "options"}
    per_request = {option.name for option in options if option.per_request}
    assert GenerateOptions.__optional_keys__ == keywords | per_request
    assert LoadOptions.__optional_keys__ <= Registry.discover().options.keys()


def test_core_alone_splits_thoughts_and_says_what_tools_need(tiny):
    registry = Registry.discover(installed=False)
    settings = registry.settings(model=tiny("llama"), backend="cpu", threads=1, max_tokens=3)
    messages = [{"role": "user", "content": "Hi"}]
    with Engine(settings, registry) as engine:
        result = engine.generate("<think>", logit_bias={ord("z"): 99})
        assert (result.reasoning, result.content, result.text) == ("zzz", "", "zzz")
        assert "plugins/server" in engine.generate(messages, tools=[{"name": "f"}]).warnings[0]
        with pytest.raises(RequestError, match="plugins/server"):
            engine.generate(messages, json_schema={})
