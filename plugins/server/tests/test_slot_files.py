"""llama-server's slot save, restore and erase."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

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


def test_id_slot_says_which_conversation_a_slot_saves(start, tmp_path):
    client = start("--slot-save-path", tmp_path, "-np", 3)
    ask = partial(client.ask, "/completion", n_predict=1)
    lengths = {}
    # Left to itself, the second prompt would go on in the first one's slot.
    for slot, prompt in ((2, "x" * 100), (1, "x" * 100 + "y" * 50), (3, "z" * 20)):
        reply = ask(prompt=prompt, id_slot=slot)
        lengths[reply["id_slot"]] = reply["tokens_evaluated"]
    assert list(lengths) == [2, 1, 0]
    for slot, length in lengths.items():
        assert client.ask(f"/slots/{slot}?action=save", filename="a")["n_saved"] == length
    assert ask(prompt="x" * 100 + "w", id_slot=0)["timings"]["cache_n"] >= 99


def test_a_request_waits_for_its_slot_and_holds_up_no_other(start, tmp_path):
    client = start("--slot-save-path", tmp_path, "-np", 2)
    ask = partial(client.ask, "/completion", prompt="a", n_predict=2, ignore_eos=True)
    slow = {"prompt": "b", "id_slot": 1, "pause": 0.05, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor() as pool:
        with client.stream("POST", "/completion", json=slow):
            client.wait_until(lambda: client.engine.usage().running == 1)
            pinned = pool.submit(ask, id_slot=1)
            client.wait_until(lambda: client.engine.usage().waiting == 1)
            assert ask()["id_slot"] == 0
            assert not pinned.done()
        assert pinned.result()["id_slot"] == 1
