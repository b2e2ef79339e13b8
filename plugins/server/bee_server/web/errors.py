"""Faults as llama-server's error objects."""

from __future__ import annotations

from bee_core import BeeError, ContextOverflowError, RequestError
from bee_core.logs import get_logger

from ..fields import Json

log = get_logger("server")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


class HttpError(Exception):
    def __init__(self, status: int, message: str, **details: object) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.fields: Json = {"code": status, "message": message, "type": kind, **details}

    @classmethod
    def of(cls, fault: Exception) -> HttpError:
        match fault:
            case HttpError():
                return fault
            case ContextOverflowError(prompt_tokens=tokens, context_tokens=context):
                # Clients match on these words, and then compact their history.
                return cls(
                    400,
                    f"request ({tokens} tokens) exceeds the available context size "
                    f"({context} tokens), try increasing it",
                    type="exceed_context_size_error",
                    n_prompt_tokens=tokens,
                    n_ctx=context,
                )
            case RequestError():
                return cls(400, str(fault))
            case BeeError():
                log.error(str(fault))
                return cls(500, str(fault))
        log.error("A request failed.", exc_info=fault)
        return cls(500, f"The request failed with {type(fault).__name__}. See the server's log.")

    def body(self, path: str) -> Json:
        """Anthropic's shape on its routes. It holds llama-server's, so either client copes."""
        if not is_anthropic(path):
            return {"error": self.fields}
        fields = dict(self.fields)
        if "n_ctx" in fields:
            counts = f"{fields['n_prompt_tokens']} tokens > {fields['n_ctx'] - 1} maximum"
            fields["message"] = f"prompt is too long: {counts}; {fields['message']}"
        return {"type": "error", "error": fields}


def is_anthropic(path: str) -> bool:
    return "/v1/messages" in path
