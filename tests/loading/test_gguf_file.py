import contextlib
import logging
import os
import random
import struct

import gguf
import numpy as np
import psutil
import pytest

from bee_core import ModelError
from bee_core.loading import storage
from bee_core.loading.gguf_file import open_gguf
from bee_core.loading.weight_types import WEIGHT_TYPES
from bee_core.testing.tiny_models import write_tiny_model
from bee_core.text.tokenizer import Tokenizer

TENSORS = {f"t{i}": np.arange(96, dtype=np.float32).reshape(3, 32) + i for i in range(5)}
KEYS = {"count": 7, "rate": 0.5, "on": True, "word": "é", "words": ["a", "", "中"], "ids": [1, 2]}
MB = 1 << 20


@pytest.fixture
def small(tmp_path, write_gguf):
    return write_gguf(tmp_path / "small.gguf", TENSORS, KEYS)


@pytest.fixture
def large(tmp_path, write_gguf):
    return write_gguf(tmp_path / "large.gguf", {"t": np.ones((64, MB // 4), np.float32)})


@pytest.fixture
def parts(tmp_path, write_gguf):
    write_gguf(tmp_path / "model.gguf", TENSORS, KEYS, split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def resident_mb():
    return psutil.Process().memory_info().rss / MB


def test_weight_types_equal_the_gguf_packages():
    known = [kind for kind in gguf.GGMLQuantizationType if kind.name in WEIGHT_TYPES]
    assert len(known) >= 32
    for kind in known:
        assert WEIGHT_TYPES[kind.name] == (kind.name, kind.value, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("mmap", [True, False])
def test_reads_what_the_gguf_package_wrote(small, mmap):
    file = open_gguf(small, mmap=mmap)
    for key, value in KEYS.items():
        assert (list if isinstance(value, list) else type(value))(file.metadata[key]) == value
    assert file.metadata["words"][-1] == "中"
    for name, values in TENSORS.items():
        np.testing.assert_array_equal(file.weights[name].floats(), values)
        assert not file.weights[name].bytes().flags.writeable


def test_golden_blocks_match_the_packages_reader(shared):
    path = shared / "fixtures/quant-blocks.gguf"
    weights = open_gguf(path).weights
    for tensor in gguf.GGUFReader(path).tensors:
        assert weights[tensor.name].type == tensor.tensor_type.name
        assert weights[tensor.name].bytes().tobytes() == tensor.data.tobytes()


def test_newest_types_fill_their_file(shared):
    path = shared / "fixtures/quant-blocks-new.gguf"
    weights = list(open_gguf(path).weights.values())
    assert [weight.type for weight in weights] == ["Q1_0", "Q2_0", "F8_E4M3"]
    following = [weight.offset for weight in weights[1:]] + [path.stat().st_size]
    assert [weight.offset + weight.nbytes for weight in weights] == following


def test_any_part_opens_the_whole_model(parts):
    assert len(parts) == 3
    for part in parts:
        file = open_gguf(part)
        assert (file.path, file.metadata["count"]) == (parts[0], 7)
        for name, values in TENSORS.items():
            np.testing.assert_array_equal(file.weights[name].floats(), values)


def test_swapped_missing_and_renamed_parts_are_named(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(ModelError, match=r"00003-of-00003.*does not belong"):
        open_gguf(parts[0])
    parts[1].unlink()
    with pytest.raises(ModelError, match=r"00002-of-00003.gguf is missing"):
        open_gguf(parts[0])
    with pytest.raises(ModelError, match="one of 3 parts"):
        open_gguf(parts[0].rename(parts[0].with_name("renamed.gguf")))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (struct.pack("<Q", 2) + b"{}", "safetensors.*bee convert"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims"),
        (b"GGUF" + struct.pack("<IQQQsIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**63), "runs past"),
        (b"GGUF" + struct.pack("<IQQQsIQIQ", 3, 1, 0, 1, b"t", 1, 32, 200, 0), "weight type 200"),
    ],
)
def test_other_files_are_told_apart(tmp_path, content, cause):
    (path := tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        open_gguf(path)


def test_paths_that_are_not_files(tmp_path, small):
    os.mkfifo(tmp_path / "pipe")
    causes = {
        ".": "folder.*small.gguf",
        "absent": "not exist",
        "pipe": "regular",
        "x" * 300: "long",
    }
    for name, cause in causes.items():
        with pytest.raises(ModelError, match=cause):
            open_gguf(tmp_path / name)


def test_every_truncation_is_refused(small):
    for size in reversed(range(small.stat().st_size)):
        os.truncate(small, size)
        with pytest.raises(ModelError):
            open_gguf(small)


def test_mutated_headers_work_or_give_one_line(tmp_path):
    path = write_tiny_model(tmp_path / "tiny.gguf", layers=1)
    header = path.read_bytes()[: min(w.offset for w in open_gguf(path).weights.values())]
    rng, refused = random.Random(0), 0
    for _ in range(400):
        mutant, at = bytearray(header), rng.randrange(len(header) - 8)
        patch = rng.choice([rng.randbytes(1), rng.randbytes(8), b"\xff" * 8, bytes(4)])
        mutant[at : at + len(patch)] = patch
        with path.open("r+b") as output:
            output.write(mutant)
        try:
            file = open_gguf(path)
            assert all(w.bytes().size == w.nbytes for w in file.weights.values())
            tokenizer = Tokenizer(file)
            tokenizer.decode(tokenizer.encode("<|im_start|>in the  é\n\n"))
        except ModelError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 130 < refused < 400


@pytest.mark.parametrize("mmap", [True, False])
def test_memory_is_taken_on_use_and_returned_on_eviction(large, mmap):
    before = resident_mb()
    weight = open_gguf(large, mmap=mmap).weights["t"]
    assert resident_mb() < before + 16
    assert weight.floats().min() == 1
    assert resident_mb() > before + 48
    weight.evict()
    if psutil.LINUX or not mmap:  # macOS keeps advised pages until it needs them.
        assert resident_mb() < before + 16
    assert weight.floats().min() == 1


@pytest.mark.parametrize("mmap", [True, False])
def test_views_share_memory_and_survive_eviction(large, mmap):
    weight = open_gguf(large, mmap=mmap).weights["t"]
    held = weight.floats()
    weight.evict()
    assert np.shares_memory(held, weight.slice_rows(3, 5).bytes())
    assert held.min() == 1


@pytest.mark.parametrize("mmap", [True, False])
def test_nothing_outlives_the_last_view(small, mmap):
    def holds_file():
        process = psutil.Process()
        maps = process.memory_maps() if psutil.LINUX else []
        return str(small.resolve()) in [each.path for each in process.open_files() + maps]

    file = open_gguf(small, mmap=mmap)
    view = file.weights["t1"].floats()
    assert holds_file()
    del file
    assert view[0, 0] == 1
    del view
    assert not holds_file()
    os.truncate(small, 400)
    with contextlib.suppress(ModelError):
        open_gguf(small, mmap=mmap)
    assert not holds_file()


def test_a_file_that_shrinks_is_an_error_without_mmap(small):
    file = open_gguf(small, mmap=False)
    os.truncate(small, 100)
    with pytest.raises(ModelError, match="shrank"):
        file.weights["t4"].bytes()


@pytest.mark.skipif(not psutil.LINUX, reason="reads locked memory from /proc")
def test_mlock_holds_what_is_viewed_until_it_is_evicted(tmp_path, write_gguf):
    def locked_kb():
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmLck"))

    path = write_gguf(tmp_path / "model.gguf", {"t": np.ones((10, 1024), np.float32)})
    before, weight = locked_kb(), open_gguf(path, mlock=True).weights["t"]
    assert locked_kb() == before
    weight.bytes()
    assert locked_kb() >= before + 40
    weight.evict()
    assert locked_kb() <= before + 8


def test_refused_mlock_warns_once_and_loads(small, monkeypatch, caplog):
    class Refusing:
        def mlock(self, address, nbytes):
            return -1

    monkeypatch.setattr(storage.ctypes, "CDLL", lambda *args, **options: Refusing())
    with caplog.at_level(logging.WARNING, "bee"):
        firsts = [w.floats()[0, 0] for w in open_gguf(small, mlock=True).weights.values()]
    assert firsts == [0, 1, 2, 3, 4]
    assert caplog.text.count("ulimit -l") == 1
