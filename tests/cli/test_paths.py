"""Every flag that takes a path, given one that the system cannot even look up."""

import pytest

RUN = "run -m MODEL -n 1 -t 1 --backend cpu"
COMMANDS = (
    "run -p a -m PATH",
    f"{RUN} -p a -md PATH",
    f"{RUN} -f PATH",
    f"{RUN} -p a --mmproj PATH",
    f"{RUN} -p a --chat-template-file PATH",
    "convert PATH -o out.gguf",
    "mmproj PATH -o out.gguf",
    "eval -m MODEL -f PATH",
    "bench -m MODEL --spec-type copyspec --prompts PATH",
    "serve -m MODEL --port 0 --api-key-file PATH",
    "serve -m MODEL --port 0 --media-path PATH",
)


@pytest.mark.parametrize("command", COMMANDS)
def test_an_impossible_path_is_named_in_one_line(bee, tiny, tmp_path, monkeypatch, command):
    for plugin in ("server", "vision", "spec_copyspec"):
        pytest.importorskip(f"bee_{plugin}")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    for path in ("x" * 300, "~no-such-user/a", "loop"):
        run = bee(*({"MODEL": tiny(), "PATH": path}.get(word, word) for word in command.split()))
        assert run.status == 2
        assert path[:9] in run.err.splitlines()[-1]
