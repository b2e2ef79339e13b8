import json
import logging
from typing import NamedTuple

import pytest

from bee_core import progress
from bee_core.cli.main import main


class Run(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def bee(capsys):
    """bee(*words) runs the program in this process."""
    logger = logging.getLogger("bee")
    handlers, level = logger.handlers[:], logger.level
    yield lambda *words: Run(main([str(word) for word in words]), *capsys.readouterr())
    logger.handlers[:] = handlers
    logger.setLevel(level)
    progress.enable(False)
