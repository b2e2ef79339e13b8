"""Tool calls in each model's own format, and replies that follow a schema or a grammar."""

from bee_core import hookimpl
from bee_core.contracts.replies import ChatContext, ChatHandler, ChatHandlerType, ReplyFormat

from .formats import gemma4, glm, harmony, llama3, mistral, qwen_json, qwen_xml, smollm3

BEE_CONTRACT = 2


def _open(context: ChatContext) -> ChatHandler:
    from .handler import Handler

    return Handler(context)


@hookimpl
def bee_chat_handlers() -> list[ChatHandlerType]:
    return [ChatHandlerType("replies", _open)]


@hookimpl
def bee_reply_formats() -> list[ReplyFormat]:
    modules = (qwen_xml, qwen_json, smollm3, glm, gemma4, harmony, mistral, llama3)
    return [*(module.FORMAT for module in modules), mistral.LIST_FORMAT]
