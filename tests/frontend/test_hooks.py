"""Each output's end is told once, however vLLM or its caller ends it."""

import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.tokenizers import get_tokenizer
from vllm.v1.engine import FinishReason

from markertrace.errors import MarkertraceError
from markertrace.rehearsal.model import write_model
from markertrace.runtime_patches.builds import comparison
from markertrace.runtime_patches.builds.files import folder_reader
from markertrace.runtime_patches.builds.needs import FRONT_END
from markertrace.runtime_patches.builds.releases import OUTPUT_PROCESSOR
from markertrace.runtime_patches.frontend import hooks
from markertrace.runtime_patches.frontend.outputs import Listener
from markertrace.runtime_patches.tracer.stop_ids import note_stale_stop_ids, stop_ids_of
from tests.frontend.rig import SUFFIX, FrontEnd
from tests.patches.trees import edit, small_copy


class Heard(Listener):
    def __init__(self):
        self.admissions, self.outputs, self.completions = 0, [], []

    def admitted(self, state, params):
        self.admissions += 1

    def finished(self, state, output):
        self.outputs.append(output)

    def returned(self, state, completion):
        self.completions.append(completion)

    @property
    def endings(self):
        return [(output.tokens, output.finish_reason, output.stop_reason) for output in self.outputs]


@pytest.fixture
def heard():
    return Heard()


@pytest.fixture
def front(heard):
    return FrontEnd(heard)


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_a_finished_output_has_all_its_tokens(front, heard, kind):
    state = weakref.ref(front.add("a", output_kind=kind))
    front.step("a", [5, 6])
    assert heard.outputs == []
    (result,) = front.step("a", [7], FinishReason.STOP, stop_reason=7)
    result.outputs[0].token_ids.append(99)
    assert heard.endings == [([5, 6, 7], "stop", 7)]
    assert (heard.outputs[0].worker_id, heard.completions) == (f"a-{SUFFIX}", result.outputs)
    assert state() is None


def test_a_stop_string_cuts_the_tokens_first(heard, tmp_path):
    tokenizer = get_tokenizer(str(write_model(tmp_path)))
    front = FrontEnd(heard, tokenizer=tokenizer)
    front.add("a", stop=["c"])
    (result,) = front.step("a", tokenizer.encode("abcd"))
    assert heard.endings == [(tokenizer.encode("abc"), "stop", "c")]
    assert result.outputs[0].token_ids == heard.outputs[0].tokens


@pytest.mark.parametrize("online", [True, False])
def test_an_abort_is_told_with_the_tokens_so_far(front, heard, online):
    state = weakref.ref(front.add("a", online=online))
    front.add("other")
    front.step("a", [5])
    front.abort("a")
    front.abort("a")
    front.step("a", [6], FinishReason.LENGTH)
    assert (heard.endings, len(heard.completions)) == ([([5], "abort", None)], online)
    assert state() is None


def test_a_caller_who_makes_the_aborts_output_itself_ends_it_once(front, heard):
    state = front.add("a", online=True)
    front.step("a", [5])
    state.make_request_output([], None, FinishReason.ABORT, None)
    front.abort("a")
    assert (heard.endings, len(heard.completions)) == ([([5], "abort", None)], 2)


def test_pooling_is_passed_over(front, heard, capfd):
    front.add("done", pooling=True)
    front.add("aborted", pooling=True, online=True)
    assert front.step("done", [], FinishReason.STOP, pooling_output=torch.ones(2))
    front.abort("aborted")
    assert (heard.admissions, heard.outputs) == (0, [])
    assert "markertrace" not in capfd.readouterr().err


@pytest.mark.parametrize("input_ends_first", [True, False])
def test_streaming_input_ends_once_and_says_that_its_prompt_grew(front, heard, input_ends_first):
    front.add("a", resumable=True)
    front.step("a", [5], FinishReason.LENGTH)
    front.add("a", prompt=[3], resumable=True)
    ends = [lambda: front.add("a"), lambda: front.step("a", [6], FinishReason.LENGTH)]
    for end in ends if input_ends_first else reversed(ends):
        assert heard.outputs == []
        end()
    assert (heard.admissions, heard.endings) == (1, [([5, 6], "length", None)])
    assert heard.outputs[0].prompt_grew


def test_a_listeners_fault_reaches_neither_vllm_nor_the_next_listener(heard, capfd):
    class Faulty(Listener):
        def finished(self, state, output):
            raise ValueError("a user's words")

    front = FrontEnd(Faulty(), heard)
    for name in "ab":
        front.add(name)
        assert front.step(name, [5], FinishReason.LENGTH)
    said = capfd.readouterr().err
    assert (len(heard.outputs), said.count("Faulty.finished failed (ValueError at")) == (2, 1)
    assert "a user's words" not in said


def test_a_feature_that_cannot_start_leaves_the_others_on(heard, monkeypatch, capfd):
    def refuse(engine):
        raise MarkertraceError("There is no room.")

    monkeypatch.setattr(hooks, "_factories", {"one": refuse, "another": lambda engine: heard})
    front = FrontEnd()
    hooks._attach(SimpleNamespace(output_processor=front.processor, engine_core=None))
    front.add("a")
    assert heard.admissions == 1
    assert "Going on without one: There is no room." in capfd.readouterr().err


def test_an_unrecognised_front_end_is_left_alone_with_one_warning(heard, monkeypatch, tmp_path, capfd):
    site = small_copy("0.35.0", tmp_path, FRONT_END)
    edit(site / OUTPUT_PROCESSOR, "token_ids = self.detokenizer.output_token_ids\n", "token_ids = []\n")
    monkeypatch.setattr(comparison, "installed_reader", lambda: folder_reader(site))
    monkeypatch.setattr(hooks, "_factories", {"one": lambda engine: heard, "another": lambda engine: heard})
    front = FrontEnd()
    hooks._attach(SimpleNamespace(output_processor=front.processor, engine_core=None))
    front.add("a")
    (warning,) = capfd.readouterr().err.splitlines()
    assert heard.admissions == 0
    assert "without one and another" in warning
    assert "RequestState._new_completion_output" in warning


def test_a_worker_in_another_process_learns_the_stop_ids_that_an_in_process_scheduler_has():
    params = SamplingParams(stop_token_ids=[7], extra_args={"markertrace_stop_ids": [1]})
    params.update_from_generation_config({"eos_token_id": [8, 9]}, eos_token_id=9)
    assert stop_ids_of(params) == [7, 8, 9]  # and a client's own note counts for nothing
    note_stale_stop_ids(params)
    assert stop_ids_of(pickle.loads(pickle.dumps(params))) == sorted({9, *params.stop_token_ids_set}) == [7, 9]
