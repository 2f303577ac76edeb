import pytest

from markertrace.errors import MarkertraceError
from markertrace.plans.run.on_cpu import scaled
from markertrace.plans.spec.plan import load_plan, parse_plan, shipped_plans
from markertrace.plans.spec.swap import Swap
from markertrace.plans.spec.tomlfiles import parse
from tests.plans.rig import PLAN, markertrace
from tests.plans.standin import ROOT


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("request_s", "reqest_s", ["limits.reqest_s", "`request_s`"]),
        ("[gates]", "[gate]", ["`gate`", "`gates`"]),
        (
            "thinking_token_budget = 5",
            "thinking_budget = 5",
            ["cases[1].settings.thinking_budget", "`thinking_token_budget`"],
        ),
        ('"any"', '"cdua"', ["gates.selftest", "`cuda`"]),
        ("tp = 2", 'tp = "2"', ["candidate.tp", "int"]),
        ("request_s = 30", "request_s = inf", ["limits.request_s"]),
        ("requests = 2", "requests = 1", ["limits.requests is 1", "2 cases"]),
        ("requests = 2", "", ["limits", "`requests` is missing"]),
        ("requests = 2", "requests = 2\nretries = 1", ["never retried"]),
        ("[constants]", 'endpoint = "http://x"\n[constants]', ["no part of a plan", "--endpoint"]),
        ("[constants]", 'rules = "stop-aware"\n[constants]', ["rules", "`stop-aware/2`"]),
        ("[constants]", 'rules = "stopaware/1"\n[constants]', ["rules", "`stop-aware/1`"]),
        ("[constants]", "max_tokens = 5\n[constants]", ["`max_tokens`", "belongs under [constants] or [sweep]."]),
        ("[constants]", 'image = "x"\n[constants]', ["belongs under [candidate]"]),
        ("tp = 2", "close = 2", ["candidate.close", "at the top"]),
        ("tp = 2", 'model = "x"', ["--model"]),
        ('name = "second"', 'name = "first"', ["two cases are named"]),
        ('name = "second"', 'name = "../second"', ["cases[1].name", "a-z"]),
        ("tp = 2", 'image = "vllm:latest"', ["candidate.image", "not a tag"]),
        ("max_tokens = 64", "chat_template_kwargs = { thinking_token_budget = 4 }", ["constants", "ignores"]),
        ("max_tokens = 64", "extra = { n = 9 }", ["`n` cannot go under extra"]),
        ("max_tokens = 64", "max_tokens = = 64", ["not valid TOML", "line 6"]),
    ],
)
def test_a_mistake_gets_its_key_and_the_way_out(old, new, words):
    with pytest.raises(MarkertraceError) as error:
        parse_plan(PLAN.replace(old, new).encode(), "plan.toml")
    assert all(word in str(error.value) for word in words), error.value


def test_a_plan_saved_on_windows_is_the_same_plan():
    assert parse_plan(PLAN.replace("\n", "\r\n").encode("utf-8-sig"), "") == parse_plan(PLAN.encode(), "")


def test_a_misspelt_plan_or_patch_gets_the_nearest(rig):
    assert "`marker-probe`" in markertrace("freeze", "marker_prob")[1]
    rig.edit("plan.toml", "tp = 2", 'patches = ["split-topp"]')
    code, printed = rig.attach()
    assert code == 2 and "`split-top-p`" in printed and not rig.out.exists()


def test_an_edited_copy_of_a_shipped_plan_is_not_passed_over(rig):
    copy = rig.folder / "marker-probe.toml"
    copy.write_text(shipped_plans()["marker-probe"].read_text().replace("[candidate]\n", "[candidate]\ntp = 4\n"))
    for code, printed in (rig.attach(plan="marker-probe"), markertrace("freeze", "marker-probe")):
        assert code == 2 and "./marker-probe.toml differs" in printed and not rig.out.exists()
    assert rig.attach(plan=copy.name)[0] == 1 and rig.check("tp") == "failed"


def test_every_shipped_plan_and_swap_example_loads():
    assert all(load_plan(name).plan.name == name for name in shipped_plans())
    swaps = [parse(path.read_bytes(), Swap, path) for path in ROOT.glob("examples/swap/*.toml")]
    assert len(swaps) == 2 and all(swap.candidate.alive for swap in swaps)


def test_the_marker_probe_is_bounded_and_its_sums_add_up():
    plan = load_plan("marker-probe").plan
    limits = plan.limits
    assert (limits.requests, limits.concurrency, limits.request_s, limits.window_s) == (2, 1, 120, 300)
    for case, words in zip(plan.cases, ("SENDMOREMONEY", "DONALDGERALDROBERT"), strict=True):
        first, second, total = map(int, case.answer.split(","))
        pairs = set(zip(words, case.answer.replace(",", ""), strict=True))
        assert first + second == total
        assert len(pairs) == len(set(words)) == len({digit for _, digit in pairs})


def test_a_rehearsal_scales_budgets_and_deadlines_but_not_the_count():
    plan = scaled(load_plan("marker-probe").plan)
    assert (plan.constants.thinking_token_budget, plan.constants.max_tokens) == (32, 64)
    assert (plan.limits.requests, plan.limits.request_s, plan.limits.window_s) == (2, 600, 1500)
