"""`bee plan`, `bee bench` and `bee plugins`."""

import pytest

ITEMS = ("weights", "kv_cache", "recurrent_state", "drafter", "vision", "checkpoints", "scratch")


def test_plan_adds_up_and_follows_the_cache_type(bee, tiny):
    def plan(*words):
        return bee("plan", "-m", tiny(), "--backend", "cpu", "--json", *words).json()

    short, long = plan("-c", 1024), plan("-c", 2048)
    assert short["total"] == sum(short[item] for item in ITEMS)
    assert short["fits"]
    assert short["weights"] == pytest.approx(tiny().stat().st_size, rel=0.1)
    # Two layers of two heads of 64, K and V, two bytes each.
    assert long["kv_cache"] - short["kv_cache"] == 1024 * 2 * 2 * 64 * 2 * 2
    assert plan("-c", 2048, "-ctk", "q4_0", "-ctv", "q4_0")["kv_cache"] < long["kv_cache"] / 2


def test_plan_for_a_small_machine_gives_settings_that_fit(bee, tiny):
    words = ("plan", "-m", tiny(), "--backend", "cpu", "--memory", "256M", "-c", 300_000)
    plan = bee(*words, "--json").json()
    assert not plan["fits"]
    assert len(plan["remedies"]) == 2
    for remedy in plan["remedies"]:
        assert bee(*words, *remedy.split(), "--json").json()["fits"]
        assert remedy in bee(*words).out
    assert "16G" in bee("plan", "-m", tiny(), "--memory", "16").err


def test_plan_advises_mapping_where_that_would_fit(bee, tiny):
    words = ("plan", "-m", tiny(vocabulary=40_000), "--backend", "cpu", "-c", 64, "--json")
    words += ("--no-mmap", "--ctx-checkpoints", 0)
    short_by_a_mebibyte = (bee(*words).json()["total"] / 2**20 - 1) / 0.75
    assert bee(*words, "--memory", f"{short_by_a_mebibyte}M").json()["remedies"] == ["--mmap"]


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_bench_names_its_tests(bee, tiny, architecture):
    words = ("bench", "-m", tiny(architecture), "--backend", "cpu", "-t", 1, "-d", 300, "-r", 2)
    results = bee(*words, "-p", 130, "-n", 100, "--json").json()
    assert [(r["test"], r["depth"]) for r in results] == [
        ("pp130", 300),
        ("tg100", 300),
        ("verify8", 300),
    ]
    assert all(result["tokens_per_second"] > 0 for result in results)
    table = bee(*words, "-p", 0, "-n", 4, "--verify", 0).out
    assert "tg4" in table
    assert "pp" not in table


def test_plugins_shows_what_runs_where(bee):
    report = bee("plugins", "--json").json()
    assert report["backends"]["cpu"]["available"]
    assert report["matrix"]["cache turbo3"]["cpu"] == "yes"
    assert "kvquant_turbo" in bee("plugins").out
