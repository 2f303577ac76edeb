"""The engine's and the front end's hops, on vLLM's own OutputProcessor, with notes written by hand."""

import asyncio
from types import SimpleNamespace

import pytest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

import markertrace
from markertrace.format.bodies import StoreRow
from markertrace.format.header import Markers
from markertrace.runtime_patches.live import engine, front_hooks, prompts
from markertrace.runtime_patches.live.follower import Follower
from markertrace.runtime_patches.live.judging import LiveJudge
from markertrace.runtime_patches.live.ledger import Ledger
from markertrace.runtime_patches.live.listener import LiveListener
from markertrace.runtime_patches.live.notes import NO_STORE_HEADERS, Note, NotedTokens
from tests.frontend.rig import SUFFIX, FrontEnd

R, OPEN, CLOSE, PHRASE, TURN = 20, 5, 13, 40, 90
MARKERS = Markers((OPEN,), (CLOSE,), (CLOSE,))
LENGTH = FinishReason.LENGTH


class Heard(LiveListener):
    def __init__(self):
        self.verdicts, self.drops = [], []

    def output_judged(self, output, verdict):
        self.verdicts.append(verdict)

    def records_dropped(self, count):
        self.drops.append(count)


def store(position, row, token=CLOSE, probability=0.25):
    return StoreRow(0, position, row, row + 1, token, 1.0, probability, R, 1, 0, -1)


def noted(notes=(), dropped=0):
    tokens = NotedTokens()
    tokens.notes, tokens.dropped = {f"{name}-{SUFFIX}": note.encode() for name, note in dict(notes).items()}, dropped
    return tokens


class Live(FrontEnd):
    """Its one request, "a", has spent its prompt's one token of reasoning."""

    def __init__(self, *listeners, markers=MARKERS, shows_verdicts=True, prompt=(OPEN, R), **params):
        self.heard, self.scheduler = Heard(), SimpleNamespace()
        judge, model = LiveJudge(markers, {"turn_start": [TURN]}), SimpleNamespace(max_model_len=1 << 20)
        follower = Follower(judge, model, [*listeners, self.heard], shows_verdicts)
        super().__init__(follower)
        front_hooks.read_notes(self.processor, follower)
        front_hooks.show_verdicts()
        self.state = self.add("a", prompt, **{"thinking_token_budget": 2, "max_tokens": 3} | params)

    def commit(self, tokens, note=None, finish_reason=None, dropped=0, **fields):
        """One step, by way of the engine's hook. Returns the completion, if vLLM gives one."""
        output = EngineCoreOutput(f"a-{SUFFIX}", list(tokens), finish_reason=finish_reason, **fields)
        sent = noted({"a": note} if note else {}, dropped)
        engine.stamp_step(self.scheduler, {0: EngineCoreOutputs(outputs=[output])}, sent)
        results = self.processor.process_outputs([output]).request_outputs
        return results[0].outputs[0] if results else None

    def force(self, **fields):
        self.commit([R, CLOSE], Note("LF", [store(3, 1)]), **fields)
        return self.commit([R], finish_reason=LENGTH)


def test_a_forced_close():
    output = Live().force()
    assert output.markertrace == {
        "status": "observed",
        "closes": [{"index": 1, "verdict": "forced", "probability": 0.25}],
        "forced_indices": [1],
        "reasoning_tokens": 1,
        "findings": [],
        "reasons": [],
    }
    assert markertrace.loss_mask(output) == [1, 0, 1]


def test_a_sampled_close():
    output = Live().commit([CLOSE, R, R], finish_reason=LENGTH)
    assert output.markertrace["closes"] == [{"index": 0, "verdict": "sampled", "probability": None}]
    assert markertrace.loss_mask(output) == [1, 1, 1]


def test_a_forced_phrase_is_masked_whole_and_has_its_first_tokens_probability():
    live = Live(markers=Markers((OPEN,), (PHRASE, CLOSE), (CLOSE,)))
    stores = [store(3, 1, PHRASE, 0.01), store(4, 2, CLOSE, 0.9)]
    output = live.commit([R, PHRASE, CLOSE], Note("LFF", stores), LENGTH)
    assert output.markertrace["closes"] == [{"index": 2, "verdict": "forced", "probability": 0.01}]
    assert markertrace.loss_mask(output) == [1, 0, 0]


def test_a_probability_that_is_no_number_is_null():
    output = Live().commit([R, CLOSE, R], Note("LFL", [store(3, 1, probability="nan")]), LENGTH)
    assert output.markertrace["closes"][0]["probability"] is None


def test_a_store_that_was_not_honoured_leaves_no_mask():
    live = Live()
    live.commit([R, 0], Note("LF", [store(3, 1)]))
    output = live.commit([CLOSE], Note("F", [store(4, 0)]), LENGTH)
    assert (output.markertrace["forced_indices"], markertrace.loss_mask(output)) == ([2], None)
    assert "force_lost" in output.markertrace["findings"]


def test_a_step_with_no_note_is_unknown_and_blames_no_budget():
    live = Live()
    live.step("a", [R, CLOSE])
    output = live.commit([R], finish_reason=LENGTH)
    assert output.markertrace == {
        "status": "unknown",
        "closes": [{"index": 1, "verdict": "unknown", "probability": None}],
        "forced_indices": None,
        "reasoning_tokens": None,
        "findings": [],
        "reasons": ["unobserved_row"],
    }
    assert markertrace.loss_mask(output) is None


def test_a_store_at_another_position_than_its_token_is_unknown():
    output = Live().commit([R, CLOSE, R], Note("LFL", [store(2, 1)]), LENGTH)
    assert output.markertrace["reasons"] == ["contradictory_records"]


def test_replayed_tokens_are_neither_forced_nor_sampled():
    assert Live(trace_decode_token_ids=[R, CLOSE, R]).force().markertrace["reasons"] == ["replayed_tokens"]


def test_a_store_that_the_scheduler_cut_off_is_no_ones():
    output = Live(max_tokens=1).commit([R], Note("LF", [store(3, 1)]), LENGTH)
    assert (output.markertrace["forced_indices"], markertrace.loss_mask(output)) == ([], [1])


def test_a_store_that_a_stop_string_cut_off_is_no_ones():
    ledger = Ledger()
    ledger.take(2, Note("LF", [store(3, 1)]).encode())
    _, stores, commit, _ = ledger.records(SimpleNamespace(prompt_length=2), [R])
    assert (stores.rows, commit.observations) == ([], "L")


def test_an_offline_abort_is_judged_once_and_its_late_tokens_are_no_fault(capfd):
    live = Live()
    live.commit([R, CLOSE], Note("LF", [store(3, 1)]))
    live.abort("a")
    live.commit([R])
    assert [verdict.forced_indices for verdict in live.heard.verdicts] == [[1]]
    assert "failed" not in capfd.readouterr().err


def test_a_caller_that_makes_the_aborts_output_itself_gets_the_verdict():
    live = Live(online=True)
    live.commit([R, CLOSE], Note("LF", [store(3, 1)]))
    (output,) = live.state.make_request_output([], None, FinishReason.ABORT, None).outputs
    live.abort("a")
    assert (markertrace.loss_mask(output), len(live.heard.verdicts)) == ([1, 0], 1)


def test_an_abort_before_the_first_token_has_an_empty_mask():
    live = Live(online=True)
    live.abort("a")
    assert markertrace.loss_mask(live.state.queue.get_nowait().outputs[0]) == []


def test_streaming_input_is_unknown():
    live = Live(online=True, resumable=True)
    live.commit([R, R, R], finish_reason=LENGTH)
    live.add("a", [R], online=True, resumable=True)
    live.abort("a")
    assert [reason.code for reason in live.heard.verdicts[0].reasons] == ["tracer_gave_up"]


@pytest.mark.parametrize(("is_faulty", "mask"), [(False, [1, 0, 1]), (True, None)])
def test_deltas_that_are_merged_for_a_slow_reader(monkeypatch, is_faulty, mask):
    if is_faulty:
        monkeypatch.setattr(front_hooks, "_carry_verdicts", lambda *args: 1 / 0)
    live = Live(online=True, output_kind=RequestOutputKind.DELTA)
    live.force()
    (merged,) = live.state.queue.get_nowait().outputs
    assert (merged.token_ids, markertrace.loss_mask(merged)) == ([R, CLOSE, R], mask)
    assert merged.markertrace["status"] == ("unknown" if is_faulty else "observed")


def test_for_metrics_alone_no_output_is_given_its_verdict():
    live = Live(shows_verdicts=False)
    assert "markertrace" not in vars(live.force())
    assert (live.heard.verdicts[0].forced_indices, live.heard.verdicts[0].budget) == ([1], 2)


def test_a_listeners_fault_spoils_nothing():
    class Faulty(LiveListener):
        def output_began(self, *args):
            raise RuntimeError

        output_judged = records_dropped = output_began

    live = Live(Faulty())
    assert (markertrace.loss_mask(live.force(dropped=1)), len(live.heard.verdicts)) == ([1, 0, 1], 1)


def test_each_drop_is_told_once_even_with_an_aborted_requests_tokens():
    live = Live(max_tokens=9)
    for total in (2, 2, 3):
        live.commit([R], dropped=total)
    live.abort("a")
    live.commit([R], dropped=7)
    assert (live.heard.drops, NO_STORE_HEADERS) == ([2, 1, 4], {"markertrace": ""})


def test_a_requests_own_trace_headers_go_on_and_are_not_changed():
    own = {"traceparent": "00-1-2-01"}
    output = EngineCoreOutput("a", [R], trace_headers=own)
    engine.stamp([output], noted())
    assert (output.trace_headers, own) == (own | NO_STORE_HEADERS, {"traceparent": "00-1-2-01"})
    assert Live().force(trace_headers=own).markertrace["forced_indices"] == [1]


@pytest.mark.parametrize("turns", [0, 20])
def test_a_long_prompt_is_read_in_turns_of_the_event_loop_and_whole_by_the_verdict(turns):
    async def serve():
        live = Live(prompt=[R, OPEN, TURN] + [R] * 100_000, max_tokens=1)
        reader = live.state.markertrace_account.prompt
        assert len(reader._packed) == prompts.TOKENS_IN_A_TURN
        for _ in range(turns):
            await asyncio.sleep(0)
        assert (reader._settings is not None) == bool(turns)
        return live.commit([CLOSE], Note("F", [store(100_003, 0)]), LENGTH).markertrace

    verdict = asyncio.run(serve())
    assert verdict["forced_indices"] == [0] and "budget_spent_by_prompt" in verdict["findings"]
