"""The controllers against simulated devices and drafters. No real clock is read."""

import itertools
import random
from collections import Counter
from math import log2
from statistics import harmonic_mean

import attrs
import pytest
from bee_control_adaptive import bee_controllers, bee_options
from bee_control_adaptive.costs import Costs

from bee_core import ConfigError
from bee_core.contracts.strategy import Budget, StepReport

LIMIT = Budget(16)
DEVICES = {
    "gpu": lambda rows: 1 + 0.004 * (rows - 1),
    "cpu": lambda rows: max(1 + 0.03 * (rows - 1), 0.25 * rows),
    "tiles of 4": lambda rows: 0.3 + 0.7 * -(-rows // 4),
}


def controllers(name, shortest=0, **flags):
    settings = {option.name: option.default for option in bee_options()}
    settings |= {f"spec_dm_{flag}": value for flag, value in flags.items()}
    settings["spec_draft_n_min"] = shortest
    return next(kind for kind in bee_controllers() if kind.name == name).open(settings)


@attrs.frozen
class Fixed:
    always: Budget

    def budget(self, limit):
        return self.always

    def observe(self, report):
        pass


@attrs.frozen
class Drafter:
    """`right` is the chance of each draft token, by position. Costs are in plain steps."""

    right: object
    per_call: float = 0.0
    per_token: float = 0.0
    offers: object = lambda position, rng: 16
    branch_gain: float = 0.0


def simulate(
    controller, drafter, device, tokens=2000, limit=LIMIT, noise=0.05, seed=0, drift=0, upset=None
):
    """The speed-up over plain decoding, and the budget of each step by position.

    `upset` may change a report's times. What it adds is left out of the speed-up.
    """
    rng, position, elapsed, budgets = random.Random(seed), 0, 0.0, {}
    while position < tokens:
        budget = budgets[position] = controller.budget(limit)
        assert 0 <= budget.depth <= limit.depth
        assert 0 <= budget.branches <= limit.branches
        depth = min(budget.depth, drafter.offers(position, rng))
        branches = budget.branches if depth else 0
        on_path = 0
        while on_path < depth and rng.random() < drafter.right(position + on_path):
            on_path += 1
        off_path = int(on_path < depth and rng.random() < drafter.branch_gain * log2(1 + branches))
        drafting = drafter.per_call + drafter.per_token * depth if budget.depth else 0.0
        verifying = DEVICES[device](1 + depth + branches)
        unit = 0.01 * (1 + drift * position / tokens)
        stall = 10 if rng.random() < noise / 5 else 1
        report = StepReport(
            budget=budget,
            drafted=depth + branches,
            drafted_depth=depth,
            accepted=on_path + off_path,
            accepted_off_path=off_path,
            context=position,
            sequences=1,
            batch_rows=1 + depth + branches,
            draft_seconds=drafting * unit * (1 + noise * rng.random()),
            verify_seconds=verifying * unit * stall * (1 + 2 * noise * rng.random()),
            observe_seconds=0.0,
        )
        controller.observe(upset(report) if upset else report)
        position, elapsed = position + 1 + report.accepted, elapsed + drafting + verifying
    return position / elapsed, budgets


def best_fixed(drafter, device, branches=(0,)):
    budgets = [Budget(d, b) for d in (1, 2, 3, 4, 5, 7, 11, 15, 16) for b in branches]
    limit = Budget(16, max(branches))
    return max(simulate(Fixed(budget), drafter, device, limit=limit)[0] for budget in budgets)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("costs", [(0.0, 0.0), (0.3, 0.0), (2.0, 0.0), (0.0, 0.5)])
def test_an_always_wrong_drafter_keeps_95_percent_of_the_plain_rate(device, costs):
    drafter = Drafter(lambda position: 0.0, *costs)
    assert simulate(controllers("profit")(), drafter, device, tokens=200)[0] >= 0.95
    assert simulate(controllers("profit")(), drafter, device)[0] >= 0.975


def test_short_requests_share_the_cost_of_probing():
    new, drafter = controllers("profit"), Drafter(lambda position: 0.0, per_call=3.0)
    rates = [simulate(new(), drafter, "cpu", tokens=20, seed=seed)[0] for seed in range(50)]
    assert len(rates) / sum(1 / rate for rate in rates) >= 0.97


@pytest.mark.parametrize("name", ["profit", "fringe"])
@pytest.mark.parametrize("device", DEVICES)
def test_drafting_resumes_when_the_text_turns_predictable(name, device):
    drafter = Drafter(lambda position: 0.0 if position < 1000 else 0.98, per_call=0.5)
    _, budgets = simulate(controllers(name)(), drafter, device)
    before = [budget.depth for position, budget in budgets.items() if 100 < position < 1000]
    after = [budget.depth for position, budget in budgets.items() if position > 1150]
    assert sum(map(bool, before)) < 0.07 * len(before)
    assert min(after) >= 3


def test_a_request_does_not_squander_what_the_last_one_saved():
    new = controllers("profit")
    simulate(new(), Drafter(lambda position: 0.95, per_token=0.2), "cpu")
    assert simulate(new(), Drafter(lambda position: 0.0, per_token=0.2), "cpu", 150)[0] >= 0.95


def test_a_drafter_that_has_paid_is_trusted_after_a_hopeless_request_but_not_for_ever():
    new = controllers("profit")
    good, hopeless = (Drafter(lambda position, p=p: p, per_call=0.5) for p in (0.9, 0.0))
    simulate(new(), good, "gpu")
    simulate(new(), hopeless, "gpu", tokens=20)
    assert simulate(new(), good, "gpu", tokens=40)[0] > 2
    rates = [simulate(new(), hopeless, "gpu", tokens=20, seed=seed)[0] for seed in range(100)]
    assert 50 / sum(1 / rate for rate in rates[50:]) >= 0.97


def test_a_deep_probe_is_not_risked_where_depth_is_dear():
    new = controllers("profit")
    simulate(new(), Drafter(lambda position: 1.0, per_token=0.15), "cpu")
    _, budgets = simulate(new(), Drafter(lambda position: 0.0, per_token=0.15), "cpu", 30)
    assert next(budget.depth for budget in budgets.values() if budget.depth) == 4


def test_one_miss_does_not_stop_a_request_whose_forerunners_paid():
    new = controllers("profit")
    simulate(new(), Drafter(lambda position: 0.9, per_token=0.2), "cpu")
    late_start = Drafter(lambda position: 0.9 * (position > 1), per_token=0.2)
    assert simulate(new(), late_start, "cpu", tokens=60)[0] > 1.5


@pytest.mark.parametrize("cost", [{"per_call": 0.8}, {"per_call": 0.5, "per_token": 0.03}])
def test_a_request_starts_at_the_depth_that_paid_the_last_one(cost):
    new, drafter = controllers("profit"), Drafter(lambda position: 0.9, **cost)
    simulate(new(), drafter, "gpu")
    _, budgets = simulate(new(), drafter, "gpu", tokens=30)
    assert next(budget.depth for budget in budgets.values() if budget.depth) >= 12


def test_a_drafter_that_pays_only_at_full_depth_is_found():
    drafter = Drafter(lambda position: 1.0, per_call=7.0)
    assert simulate(controllers("profit")(), drafter, "gpu")[0] > 1.9


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("right", [0.4, 0.6, 0.8, 0.95])
@pytest.mark.parametrize("costs", [(0.2, 0.0), (0.0, 0.12)])
def test_profit_comes_close_to_the_best_fixed_depth(device, right, costs):
    drafter = Drafter(lambda position: right, *costs)
    found, _ = simulate(controllers("profit")(), drafter, device, drift=2)
    assert found >= 0.92 * best_fixed(drafter, device)


@pytest.mark.parametrize("device", ["gpu", "cpu"])
def test_the_tree_is_as_large_as_the_device_makes_worthwhile(device):
    drafter = Drafter(lambda position: 0.6, per_call=0.2, branch_gain=0.15)
    found, budgets = simulate(controllers("profit")(), drafter, device, limit=Budget(16, 32))
    branches = sum(budget.branches for budget in budgets.values()) / len(budgets)
    assert branches > 10 if device == "gpu" else branches < 3
    assert found >= 0.92 * best_fixed(drafter, device, branches=(0, 1, 4, 16, 32))


@pytest.mark.parametrize("device", DEVICES)
def test_bursts_of_copying_are_taken_in_full(device):
    def copying(position):
        return position % 400 >= 300

    drafter = Drafter(
        right=lambda position: 1.0 if copying(position) else 0.15,
        per_call=0.002,
        offers=lambda position, rng: 16 if copying(position) else rng.choice([0] * 8 + [1, 2]),
    )
    found, _ = simulate(controllers("profit")(), drafter, device)
    assert found >= 0.96 * best_fixed(drafter, device)


@pytest.mark.parametrize("seed", range(5))
def test_a_gpus_slow_first_passes_do_not_stop_drafting(seed):
    uses = Counter()

    def preparing(report):
        """Each shape is lowered at its first use and recorded at its second."""
        drafting = [("draft", report.budget.depth), ("context", report.accepted)]
        shapes = [("verify", report.batch_rows), *drafting * bool(report.budget.depth)]
        shapes = [(*shape, report.context // 128 % 3) for shape in shapes]
        uses.update(shapes)
        verify, *draft = ({1: 0.3, 2: 0.1}.get(uses[shape], 0) for shape in shapes)
        return attrs.evolve(
            report,
            verify_seconds=report.verify_seconds + verify,
            draft_seconds=report.draft_seconds + sum(draft) / 5,
            prepared=bool(verify or any(draft)),
        )

    drafter = Drafter(lambda position: 0.7, per_call=0.6)
    found, _ = simulate(controllers("profit")(), drafter, "gpu", 400, seed=seed, upset=preparing)
    assert found >= 0.8 * best_fixed(drafter, "gpu")


def test_one_stalled_draft_does_not_stop_drafting():
    stalls = iter([1.0])

    def stalling(report):
        stall = next(stalls, 0) if report.context > 500 else 0
        return attrs.evolve(report, draft_seconds=report.draft_seconds + stall)

    drafter = Drafter(lambda position: 0.5, per_call=0.6)
    found, _ = simulate(controllers("profit")(), drafter, "gpu", upset=stalling)
    assert found >= 0.92 * best_fixed(drafter, "gpu")


@pytest.mark.parametrize("step", range(3, 20))
def test_a_stall_before_costs_are_known_does_not_silence_later_requests(step):
    def rate(stalled_step):
        new, steps = controllers("profit"), itertools.count()

        def stalling(report):
            stall = next(steps) == stalled_step
            return attrs.evolve(report, draft_seconds=report.draft_seconds + stall)

        drafter = Drafter(lambda position: 0.85, per_call=0.5)
        rates = [simulate(new(), drafter, "gpu", 128, seed=n, upset=stalling)[0] for n in range(8)]
        return harmonic_mean(rates)

    assert rate(step) >= 0.9 * rate(None)


def test_the_sequences_of_one_step_do_not_confirm_its_stall():
    costs, steps = Costs(3), itertools.count()

    def step(depth, draft_seconds):
        seconds = draft_seconds, 1 + 0.001 * next(steps), 0
        report = StepReport(Budget(depth), depth, depth, 0, 0, 0, 3, 3 * (1 + depth), *seconds)
        return [costs.learn(report, resumed=False) for _ in range(3)]

    step(0, 0)
    step(4, 0.5)
    assert max(step(8, 100)) < 1
    assert step(8, 100)[0] > 50


def test_stalls_in_the_first_drafts_do_not_make_wide_passes_look_cheap():
    def stalling(report):
        stall = 10 if report.drafted and report.context < 12 else 1
        return attrs.evolve(report, verify_seconds=stall * report.verify_seconds)

    def hopeless_after_easy(upset):
        new = controllers("profit")
        simulate(new(), Drafter(lambda position: 1.0, per_token=0.15), "cpu", 100, upset=upset)
        return simulate(new(), Drafter(lambda position: 0.0, per_token=0.15), "cpu", 200)[0]

    assert hopeless_after_easy(stalling) >= 0.95 * hopeless_after_easy(None)


def test_fringe_settles_where_acceptance_runs_out():
    def mean_depth(right):
        _, budgets = simulate(controllers("fringe")(), Drafter(lambda position: right), "gpu")
        return sum(budget.depth for budget in budgets.values()) / len(budgets)

    assert mean_depth(0.05) < 1 < mean_depth(0.7) < 7 < 14 < mean_depth(0.99)


@pytest.mark.parametrize("name", ["profit", "fringe"])
@pytest.mark.parametrize("limit", [Budget(0), Budget(1), Budget(2, 1), Budget(64, 128)])
def test_any_limit_is_kept(name, limit):
    speed_up, _ = simulate(controllers(name)(), Drafter(lambda _: 0.9), "gpu", 300, limit)
    assert (speed_up > 1.5) == (limit.depth > 0)


@pytest.mark.parametrize("name", ["profit", "fringe"])
def test_no_draft_is_too_short_to_be_verified(name):
    _, budgets = simulate(controllers(name, shortest=6)(), Drafter(lambda _: 0.7), "cpu", 300)
    assert min(budget.depth for budget in budgets.values() if budget.depth) == 6


def test_crossed_fringe_bounds_are_refused():
    with pytest.raises(ConfigError, match=r"fringe-min is 0.6.*fringe-max 0.5"):
        controllers("fringe", fringe_min=0.6)


def test_the_log_says_why_drafting_stopped(caplog):
    with caplog.at_level("DEBUG", "bee"):
        simulate(controllers("profit")(), Drafter(lambda at: 0.9 * (at < 300), per_call=0.3), "cpu")
    assert "drafting stopped: it does not pay" in caplog.text


@pytest.mark.parametrize("device", ["gpu", "cpu"])
def test_a_first_reply_pays_though_its_first_drafts_are_slow_and_wrong(device):
    slowness = iter([20])

    def cold(report):
        factor = next(slowness, 1) if report.budget.depth else 1
        return attrs.evolve(report, draft_seconds=factor * report.draft_seconds)

    drafter = Drafter(lambda position: 0.85 * (position > 5), per_call=0.5)
    found, _ = simulate(controllers("profit")(), drafter, device, tokens=120, upset=cold)
    assert found >= 0.8 * simulate(Fixed(Budget(5)), drafter, device, tokens=120)[0]


def simulate_pair(model, copy, device, tokens=2000):
    """A drafter beside a copier. Returns the speed-up, and where the drafter ran."""
    controller, rng, drafters = controllers("profit")(), random.Random(0), {"m": model, "c": copy}
    position, elapsed, ran = 0, 0.0, []
    while position < tokens:
        asked = controller.budgets(dict.fromkeys(drafters, LIMIT))
        offer = min(asked["c"].depth, copy.offers(position, rng))
        budgets = controller.revise(asked, {"c": offer} if offer else {})
        depths, right = {"m": budgets["m"].depth, "c": offer}, {}
        for name, depth in depths.items():
            misses = (n for n in range(depth) if rng.random() >= drafters[name].right(position + n))
            right[name] = next(misses, depth)
        verified = [name for name in drafters if budgets[name].depth]
        rows = 1 + sum(depths[name] for name in verified)
        drafting = {name: drafters[name].per_call * bool(depths[name]) for name in drafters}
        reports = {
            name: StepReport(
                budgets[name] if name in verified else Budget(depth), depth, depth, right[name], 0,
                position, 1, rows, drafting[name], DEVICES[device](rows), 0.0,
            )
            for name, depth in depths.items()
        }  # fmt: skip
        controller.observe_each(reports)
        if depths["m"]:
            ran.append(position)
        position += 1 + max((right[name] for name in verified), default=0)
        elapsed += sum(drafting.values()) + DEVICES[device](rows)
    return position / elapsed, ran


COPIER = Drafter(
    right=lambda position: 1.0 if position % 400 >= 300 else 0.15,
    per_call=0.002,
    offers=lambda position, rng: 16 if position % 400 >= 300 else rng.choice([0] * 4 + [1, 2]),
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("right", [0.0, 0.75])
def test_two_strategies_do_as_well_as_the_better_alone(device, right):
    model = Drafter(lambda position: right, per_call=0.5)
    alone = max(simulate(controllers("profit")(), each, device)[0] for each in (model, COPIER))
    assert simulate_pair(model, COPIER, device)[0] >= 0.97 * alone


def test_a_long_sure_copy_spares_the_drafters_pass():
    _, ran = simulate_pair(Drafter(lambda position: 0.7, per_call=0.5), COPIER, "gpu")
    assert sum(position % 400 < 300 for position in ran) > 300
    assert not [position for position in ran if position > 800 and position % 400 >= 300]
