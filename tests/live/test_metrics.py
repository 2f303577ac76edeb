"""What each verdict adds to the metrics. test_served.py has them on a real server."""

from prometheus_client import REGISTRY

from markertrace.analyzers.verdicts.live import no_live_verdict
from markertrace.runtime_patches.live.metrics import MetricsListener
from markertrace.runtime_patches.live.verdict import LiveClose, LiveVerdict


def value(name, model, **labels):
    return REGISTRY.get_sample_value(f"markertrace_{name}", {"model_name": model, **labels})


def test_an_unknown_output_is_counted_but_has_no_length():
    verdict = LiveVerdict(closes=[LiveClose(3, "unknown")], reasons=[no_live_verdict()], budget=2)
    MetricsListener("blind").output_judged(None, verdict)
    assert value("outputs_total", "blind", status="unknown") == value("closes_total", "blind", verdict="unknown") == 1
    assert value("reasoning_tokens_count", "blind") == value("budget_used_ratio_count", "blind") == 0


def test_only_a_budget_above_zero_has_a_share():
    listener = MetricsListener("shares")
    for tokens, budget in [(0, 0), (30, None), (10, 40), (40, 40), (41, 40)]:
        listener.output_judged(None, LiveVerdict(forced_indices=[], reasoning_tokens=tokens, budget=budget))
    assert (value("reasoning_tokens_count", "shares"), value("reasoning_tokens_sum", "shares")) == (5, 121)
    buckets = [value("budget_used_ratio_bucket", "shares", le=bound) for bound in ("0.1", "0.99", "1.0", "+Inf")]
    assert buckets == [0, 1, 2, 3]


def test_engines_in_one_process_add_up_by_model():
    for model, count in [("first", 2), ("second", 5), ("first", 1)]:
        MetricsListener(model).records_dropped(count)
    assert (value("dropped_total", "first"), value("dropped_total", "second")) == (3, 5)
