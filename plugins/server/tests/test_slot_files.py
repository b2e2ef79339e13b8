"""llama-server's slot save, restore and erase."""

import pytest

pytest.importorskip("bee_cache_disk")


def test_a_saved_slot_spares_another_server_the_prompt(start, tmp_path):
    request = {"prompt": "x" * 400, "n_predict": 4, "seed": 1}
    first = start("--slot-save-path", tmp_path, "-np", 1)
    cold = first.ask("/completion", **request)
    saved = first.ask("/slots/0?action=save", filename="a b.bin")
    assert saved["n_saved"] == cold["timings"]["prompt_n"] + 3
    assert saved["n_written"] == (tmp_path / "a b.bin").stat().st_size
    assert first.post("/slots/0?action=erase").json() == {
        "id_slot": 0,
        "n_erased": saved["n_saved"],
    }
    assert first.ask("/completion", **request)["timings"]["cache_n"] == 0

    second = start("--slot-save-path", tmp_path, "-np", 2)
    restored = second.ask("/slots/1?action=restore", filename="a b.bin")
    assert (restored["n_restored"], restored["n_read"]) == (saved["n_saved"], saved["n_written"])
    warm = second.ask("/completion", **request)
    assert (warm["timings"]["prompt_n"], warm["content"]) == (1, cold["content"])


def test_bad_slot_requests(start, tmp_path):
    client = start("--slot-save-path", tmp_path / "slots", "-np", 1)
    for name in ("", "../a", "a/b", "/a", ".", "..", "a\0", "a\\b", "a" * 300):
        assert "Invalid filename" in client.refusal("/slots/0?action=save", 400, filename=name)
    for path in ("1?action=save", "x?action=save", "0?action=load", "0", "0?action=restore"):
        assert client.refusal(f"/slots/{path}", 400, filename="absent")
    assert not (tmp_path / "slots").exists()
