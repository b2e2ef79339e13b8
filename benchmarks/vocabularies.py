"""Run llama.cpp's vocabulary test files through Bee's tokenizers. Exits with 1 if one differs.

vocabularies.py LLAMA_CPP/models
"""

import sys
from pathlib import Path

from bee_core import ModelError
from bee_core.loading.gguf_file import open_gguf
from bee_core.text.tokenizer import Tokenizer

SEPARATOR = "\n__ggml_vocab_test__\n"


def main(folder: Path) -> int:
    faults = 0
    for inputs in sorted(folder.glob("ggml-vocab-*.gguf.inp")):
        path = inputs.with_suffix("")
        try:
            tokenizer = Tokenizer(open_gguf(path))
        except ModelError:
            print(f"{path.name}: refused")
            continue
        texts = inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        lines = inputs.with_suffix(".out").read_text().splitlines()
        same = sum(
            tokenizer.encode(text, add_special=False, parse_special=False)
            == [int(token) for token in line.split()]
            for text, line in zip(texts, lines, strict=True)
        )
        print(f"{path.name}: {same} of {len(texts)}")
        faults += len(texts) - same
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
