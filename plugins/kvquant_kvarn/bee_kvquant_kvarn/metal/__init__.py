"""The fragment for the Metal backend."""

from importlib.resources import files

from bee_core.contracts.codec import PageFormat

from ..format import KvarnFormat


def load(page_format: PageFormat) -> str:
    assert isinstance(page_format, KvarnFormat)
    is_keys = int(page_format.side == "keys")
    constants = f"enum {{ BITS = {page_format.bits}, IS_KEYS = {is_keys} }};\n"
    return constants + (files(__package__) / "kvarn.metal").read_text()
