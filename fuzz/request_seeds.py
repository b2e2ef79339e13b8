"""Valid bodies for each route, and words that a body may hold beside theirs."""

from typing import Any

SCHEMA = {
    "$defs": {"n": {"type": "integer", "minimum": 1}},
    "properties": {
        "a": {"type": "string", "minLength": 1, "maxLength": 9, "pattern": "^[a-c]+$|x"},
        "b": {"anyOf": [{"$ref": "#/$defs/n"}, {"enum": ["x"]}]},
    },
    "required": ["a"],
}
FUNCTION = {"name": "f", "parameters": SCHEMA, "strict": False}
TEXT = {"type": "text", "text": "a"}
HELLO = [{"role": "user", "content": "a"}]
SAMPLING = {
    "max_tokens": 4, "stop": ["x"], "seed": 1, "n": 2, "logit_bias": [[1, 1]], "top_k": 4,
    "temperature": 1, "speculative": {"tree_budget": 1, "n_max": 1}, "dry_multiplier": 1,
    "dry_sequence_breakers": ["a"], "repeat_penalty": 2, "repeat_last_n": 4,
}  # fmt: skip
CHAT = {
    "messages": [
        {"role": "system", "content": [TEXT]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "content": "a", "tool_call_id": "1"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "chat_template_kwargs": {"enable_thinking": False},
}
STRUCTURED = {
    "messages": HELLO,
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "logprobs": True, "top_logprobs": 1, "stream_options": {"include_usage": True},
}  # fmt: skip
ANTHROPIC = {
    "system": [TEXT],
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "content": [TEXT]}, TEXT]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
}
RESPONSES = {
    "instructions": "a",
    "input": [
        {"type": "reasoning", "summary": [TEXT]},
        {"type": "function_call", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "output": [{"type": "input_text", "text": "a"}]},
    ],
    "tools": [FUNCTION],
    "text": {"format": {"type": "text"}},
    "reasoning": {"effort": "low"},
}
GRAMMAR = 'root ::= word ("," word){1,2}\nword ::= [a-c]+ | "é" # a comment'
BODIES: dict[str, list[dict[str, Any]]] = {
    "/v1/chat/completions": [CHAT, STRUCTURED, {"messages": HELLO, **SAMPLING}],
    "/v1/completions": [{"prompt": ["a", [1, "b"]], "logprobs": 1, "json_schema": SCHEMA}],
    "/v1/responses": [RESPONSES],
    "/v1/messages": [ANTHROPIC],
    "/completion": [
        {"prompt": [1, 2], "grammar": GRAMMAR, "response_fields": ["a/b"]},
        {"prompt": "abab", "n_probs": 2, **SAMPLING},
    ],
    "/infill": [{"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "c"}]}],
    "/embedding": [{"content": ["a", [1, "b"]], "embd_normalize": 2}],
    "/v1/embeddings": [{"input": "a", "encoding_format": "base64", "dimensions": 4}],
    "/rerank": [{"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1}],
    "/tokenize": [{"content": "a", "with_pieces": True}],
    "/detokenize": [{"tokens": [1]}],
    "/apply-template": [CHAT],
    "/v1/messages/count_tokens": [ANTHROPIC],
    "/v1/chat/completions/input_tokens": [CHAT],
    "/v1/responses/input_tokens": [RESPONSES],
}
WORDS = """top_p min_p typical_p min_keep presence_penalty frequency_penalty dry_base special
    dry_allowed_length dry_penalty_last_n ignore_eos cache_prompt n_predict n_cmpl n_min p_min
    branch_budget t_max_predict_ms return_progress timings_per_token return_tokens
    thinking_budget_tokens reasoning reasoning_effort reasoning_format reasoning_content
    reasoning_loop_window reasoning_loop_max_period chat_template_kwargs add_generation_prompt
    parallel_tool_calls image_marker messages tools self user assistant system developer required
    none auto image image_url input_image document source base64 url data data:,AAAA type items
    prefixItems allOf oneOf const enum $ref $id format pattern maxLength minLength maxItems maximum
    multipleOf additionalProperties patternProperties x-guidance string object array null boolean
    number strict <|im_end|> <think> <tool_call>""".split()  # noqa: SIM905
