"""Python that starts in a checkout finds these sources ahead of the Bee that pip installed."""

from importlib.util import find_spec
from pathlib import Path

if find_spec("._sampling", __package__) is None:
    raise ImportError(
        f"{Path(__file__).parent} holds Bee's sources, not compiled for this Python. Start Python "
        "in another folder to use an installed Bee, or run `make install` and use .venv/bin/python."
    )
