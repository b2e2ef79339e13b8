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


@pytest.fixture
def cramped(bee, tiny):
    """The plan of a model whose trained context needs about 60 MiB of f16, within so many MiB."""
    model = tiny(context=60_000)
    words = ("--backend", "cpu", "-cram", 0, "--fit-target", 0, "--json")
    return lambda mib, *more: bee("plan", *more, model, *words, f"--max-memory={mib}M").json()


@pytest.mark.parametrize("more", [(), ("-c", "40k"), ("bee", "serve", "--port", 1)])
def test_plan_recommends_the_best_cache_that_holds_the_context(bee, cramped, more):
    needs = cramped(4096, *more)["needs"]["host"] >> 20
    assert "-ctk" not in cramped(4096, *more)["command"]
    plan = cramped(needs - 5, *more)
    wanted = 40_960 if "-c" in more else 60_000
    assert plan["contexts"]["f16"] < wanted <= plan["contexts"]["q8_0"]
    assert plan["command"][:2] == ["bee", "serve" if "serve" in more else "run"]
    assert plan["command"][-4:] == ["-ctk", "q8_0", "-ctv", "q8_0"]
    again = bee("plan", *plan["command"], "--json").json()
    assert (again["fits"], again["ctx_size"]) == (True, wanted)
    assert again["command"] == plan["command"]


def test_a_flag_of_the_server_plans_its_four_slots(cramped):
    served = cramped(4096, "--port", 8080, "--api-key", "k")
    assert served["total"] == cramped(4096, "--serve", "-np", 4)["total"]
    assert served["total"] - (128 << 20) > cramped(4096, "-np", 4)["total"] > cramped(4096)["total"]


def test_plan_says_what_no_context_would_mend(cramped):
    plan = cramped(1)
    assert (plan["fits"], plan["command"]) == (False, [])
    assert "weights alone" in plan["refusal"]
    assert "trained for 60000" in cramped(4096, "-c", "64k")["notes"][-1]
