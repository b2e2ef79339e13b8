import json
from typing import NamedTuple

import pytest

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
    return lambda *words: Run(main([str(word) for word in words]), *capsys.readouterr())
