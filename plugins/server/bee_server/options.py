"""The flags of `bee serve`, beside the engine's."""

from bee_core.contracts.options import Option, choice, integer, real, switch, text

REASONING_FORMATS = ("deepseek", "auto", "deepseek-legacy", "none")

# fmt: off
OPTIONS = (
    Option(("--host",), text, "127.0.0.1", "the address to listen on, or a socket as PATH.sock"),
    Option(("--port",), integer(0, 65535), 8080, "the port; 0 takes any that is free"),
    Option(("--alias", "-a"), text, None, "the model's name in the API, or a comma list of names"),
    Option(("--api-prefix",), text, "", "a path in front of every route, such as /bee"),
    Option(("--api-key",), text, (), "a key that clients must send, or a comma list of keys",
           variables=("LLAMA_API_KEY",), repeatable=True),
    Option(("--api-key-file",), text, None, "a file of keys, one on each line"),
    Option(("--cors-origins",), text, (), "comma list of sites whose pages may call; * is any",
           repeatable=True),
    Option(("--ssl-key-file",), text, None, "a PEM private key, to serve HTTPS"),
    Option(("--ssl-cert-file",), text, None, "its PEM certificate"),
    Option(("--media-path",), text, None, "a folder whose images requests may name by file://"),
    Option(("--media-hosts",), text, (), "comma list of hosts that images may be fetched from",
           repeatable=True),
    Option(("--timeout", "-to"), real(0.01), 600, "seconds that a client may take to send or read"),
    Option(("--sse-ping-interval",), real(0.01), 10, "seconds of silence before a keep-alive"),
    Option(("--drain-timeout",), integer(0), 60, "seconds that replies get to finish at shutdown"),
    Option(("--step-timeout",), real(0.01), 120, "seconds in one step before /health fails"),
    Option(("--max-body-mib",), integer(1), 32, "the largest request"),
    Option(("--max-queue",), integer(0), 64, "requests that may wait for a slot"),
    Option(("--metrics",), switch, False, "offer /metrics",
           variables=("LLAMA_ARG_ENDPOINT_METRICS",)),
    Option(("--slots",), switch, True, "offer /slots", negations=("--no-slots",),
           variables=("LLAMA_ARG_ENDPOINT_SLOTS",)),
    Option(("--slot-save-path",), text, None, "a folder in which /slots may save and restore"),
    Option(("--webui", "--ui"), switch, True, "offer the chat page",
           negations=("--no-webui", "--no-ui")),
    Option(("--prefill-assistant",), switch, True, "continue a last message by the assistant",
           negations=("--no-prefill-assistant",)),
    Option(("--spm-infill",), switch, False, "put the suffix before the prefix in /infill"),
    Option(("--reasoning-format",), choice(*REASONING_FORMATS), "deepseek",
           "deepseek puts thoughts in reasoning_content, none in content, deepseek-legacy in both",
           variables=("LLAMA_ARG_THINK",)),
    Option(("--reasoning-budget",), integer(-1), -1, "most tokens of thought; -1 is no limit",
           variables=("LLAMA_ARG_THINK_BUDGET",)),
    Option(("--reasoning-budget-message",), text, "", "the last words of a thought that is cut",
           variables=("LLAMA_ARG_THINK_BUDGET_MESSAGE",)),
    Option(("--reasoning-effort",), text, None, "passed to the chat template; none stops thinking"),
    Option(("--reasoning-preserve",), switch, None, "have the template keep earlier thoughts",
           negations=("--no-reasoning-preserve",)),
)
# fmt: on


def listed(values: tuple[str, ...]) -> list[str]:
    """The items of a flag that may be repeated, and takes a comma list each time."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]
