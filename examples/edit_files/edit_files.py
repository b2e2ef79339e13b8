"""Apply one instruction to several files, and print the changes as a patch.

    python edit_files.py model.gguf "Rename total to subtotal." cart.py bill.py > edit.patch
    git apply edit.patch

The files share each pass through the model. A reply mostly repeats its file, so CopySpec drafts
most of it: this needs the plugin bee-spec-copyspec.
"""

import argparse
import difflib
import io
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bee_core import BeeError, Engine

AT_ONCE = 4
# Longer than any fence that a Markdown file is likely to hold.
FENCE = "````"


class IncompleteEditError(Exception):
    pass


def edit(engine: Engine, instruction: str, text: str) -> str:
    request = f"{FENCE}\n{text}\n{FENCE}\n\n{instruction} Reply with the whole file."
    # Beginning the reply for the model spares us its preamble, and tells us how it will end.
    prompt = engine.render([{"role": "user", "content": request}], reasoning="off") + f"{FENCE}\n"
    room = 2 * len(engine.tokenize(text)) + 256
    result = engine.generate(prompt, temperature=0, max_tokens=room, stop=[f"\n{FENCE}"])
    if result.stop_type != "word":
        raise IncompleteEditError("The model did not write the whole file.")
    return result.text


def patch(engine: Engine, instruction: str, path: Path) -> str:
    old = path.read_bytes().decode()
    body = old.rstrip("\r\n")
    new = edit(engine, instruction, body.replace("\r\n", "\n"))
    new = (new.replace("\n", "\r\n") if "\r\n" in old else new) + old.removeprefix(body)
    lines = difflib.unified_diff(split(old), split(new), f"a/{path}", f"b/{path}")
    unended = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + unended for line in lines)


def split(text: str) -> list[str]:
    """Lines as git counts them: `str.splitlines` also breaks at form feeds."""
    return io.StringIO(text, newline="\n").readlines()


def print_patches(engine: Engine, instruction: str, paths: list[Path]) -> int:
    """One file's fault does not cost the others their patch. Returns the exit status."""
    status = 0
    # The engine closes first, so that Ctrl-C cancels the replies and does not wait for them.
    with ThreadPoolExecutor(engine.parallel) as pool, engine:
        patches = [pool.submit(patch, engine, instruction, path) for path in paths]
        for path, pending in zip(paths, patches, strict=True):
            try:
                sys.stdout.write(pending.result())
            except (BeeError, IncompleteEditError, OSError, UnicodeError) as fault:
                print(f"Skipped {path}. {fault}", file=sys.stderr)
                status = 1
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description="Edit files by an instruction; print a patch.")
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("instruction")
    parser.add_argument("paths", nargs="+", type=Path)
    arguments = parser.parse_args()
    parallel = min(AT_ONCE, len(arguments.paths))
    try:
        engine = Engine.load(arguments.model, spec_type="copyspec", parallel=parallel)
    except BeeError as fault:
        parser.exit(2, f"error: {fault}\n")
    return print_patches(engine, arguments.instruction, arguments.paths)


if __name__ == "__main__":
    sys.exit(main())
