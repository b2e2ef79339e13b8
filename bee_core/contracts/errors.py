"""Faults that the user can mend. Each message is one line: the cause, then the way out."""


class BeeError(Exception):
    """Bad input or a refusal. The command line prints it and exits with status 2."""


class ConfigError(BeeError):
    """An option is mistyped, or a combination of options is not supported."""


class ModelError(BeeError):
    """A model file is missing, damaged or of a kind that Bee does not run."""


class DeviceError(BeeError):
    """A device failed, or gave wrong results. At load, --backend auto then turns to the CPU."""


class RequestError(BeeError):
    """A prompt, a conversation or a sampling setting cannot be used."""


class ContextOverflowError(RequestError):
    """A prompt does not fit the context. Nothing is ever dropped from it unasked."""

    def __init__(self, prompt_tokens: int, context_tokens: int) -> None:
        super().__init__(
            f"The prompt has {prompt_tokens} tokens, which leaves no room for a reply in a "
            f"context of {context_tokens}. Shorten it or raise --ctx-size."
        )
        self.prompt_tokens = prompt_tokens
        self.context_tokens = context_tokens

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        """So that it survives the way back from a worker process."""
        return type(self), (self.prompt_tokens, self.context_tokens)
