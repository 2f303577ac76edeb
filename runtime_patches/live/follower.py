"""The third hop: the front end keeps a ledger for each output, judges it as it ends, and passes the verdict on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from markertrace.analyzers.verdicts.live import no_live_verdict
from markertrace.format.bodies import Settings
from markertrace.runtime_patches.frontend.outputs import FinishedOutput, Listener
from markertrace.runtime_patches.live.judging import LiveJudge
from markertrace.runtime_patches.live.ledger import Ledger
from markertrace.runtime_patches.live.listener import LiveListener, LiveOutput
from markertrace.runtime_patches.live.notes import DROPPED_KEY, NO_STORE_HEADERS, NOTE_KEY
from markertrace.runtime_patches.live.offline import MASK_ATTRIBUTE, VERDICT_ATTRIBUTE
from markertrace.runtime_patches.live.prompts import PromptReader
from markertrace.runtime_patches.live.verdict import LiveVerdict
from markertrace.runtime_patches.runners.faults import report_fault
from markertrace.runtime_patches.tracer.describe import settings_of


class _Account(Ledger):
    """An output's ledger, with all else that is kept of it. It lies on vLLM's RequestState, and so lasts as long."""

    __slots__ = ("output", "prompt")

    def __init__(self, state: Any, params: Any) -> None:
        super().__init__()
        self.output = LiveOutput(state.external_req_id, state.request_index, params)
        self.prompt: PromptReader | None = None  # None if its admission failed


class Follower(Listener):
    """Follows the outputs of one OutputProcessor. `model_config` is read late, as vLLM may shrink its max_model_len."""

    def __init__(
        self, judge: LiveJudge, model_config: Any, listeners: Sequence[LiveListener], shows_verdicts: bool
    ) -> None:
        self._judge, self._model_config = judge, model_config
        self._listeners, self._shows_verdicts = listeners, shows_verdicts

    def admitted(self, state: Any, params: Any) -> None:
        account = state.markertrace_account = _Account(state, params)
        for listener in self._listeners:
            _tell(listener.output_began, account.output)
        tokens = state.prompt_token_ids or [0] * state.prompt_len  # for embeddings, the workers have zeros too
        account.prompt = PromptReader(tokens, functools.partial(self._describe, params))
        account.prompt.read_in_turns()

    def _describe(self, params: Any, prompt: Any) -> Settings:
        return settings_of(prompt, params, self._model_config.max_model_len, self._judge.markers, self._judge.roles)

    def take_notes(self, states: Mapping[str, Any], outputs: Iterable[Any]) -> None:
        """Call with each step's EngineCoreOutputs, before vLLM processes them."""
        for output in outputs:
            try:
                if output.trace_headers == NO_STORE_HEADERS:  # the one path that every token takes, so it is bare
                    states[output.request_id].markertrace_account.count += len(output.new_token_ids)
                else:
                    self._take_note(states, output)
            except Exception as error:
                give_up(states.get(output.request_id), error)

    def _take_note(self, states: Mapping[str, Any], output: Any) -> None:
        headers = output.trace_headers or {}
        if DROPPED_KEY in headers:
            for listener in self._listeners:
                _tell(listener.records_dropped, int(headers[DROPPED_KEY]))
        states[output.request_id].markertrace_account.take(len(output.new_token_ids), headers.get(NOTE_KEY))

    def finished(self, state: Any, output: FinishedOutput) -> None:
        account = _account_of(state) or _Account(state, output.params)
        try:
            verdict = self._verdict(account, output)
        except Exception as error:
            report_fault("The front end, while judging an output,", error)
            verdict = LiveVerdict(length=len(output.tokens), reasons=[no_live_verdict()])
        account.output.verdict = verdict
        for listener in self._listeners:
            _tell(listener.output_judged, account.output, verdict)

    def _verdict(self, account: _Account, output: FinishedOutput) -> LiveVerdict:
        if account.prompt is None:
            return LiveVerdict(length=len(output.tokens), reasons=[no_live_verdict()])
        if output.prompt_grew:
            account.fault = "its prompt grew after it had started, as with streaming input"
        records = account.records(account.prompt.settings(), output.tokens)
        return self._judge.judge(records, output.tokens, output.finish_reason, output.stop_reason)

    def returned(self, state: Any, completion: Any) -> None:
        account = _account_of(state)
        if self._shows_verdicts and account and (verdict := account.output.verdict):
            vars(completion).update({VERDICT_ATTRIBUTE: verdict.to_json(), MASK_ATTRIBUTE: verdict.loss_mask()})


def _account_of(state: Any) -> _Account | None:
    return getattr(state, "markertrace_account", None)


def give_up(state: Any, error: Exception) -> None:
    """Make an output unknown. A request with no account was aborted or is for pooling, so nothing is wrong."""
    if account := _account_of(state):
        account.fault = f"fault while reading a note: {type(error).__name__}"
        report_fault("The front end, while reading a live note,", error)


def _tell(call: Callable[..., None], *args: Any) -> None:
    try:
        call(*args)
    except Exception as error:
        report_fault(call.__qualname__, error)
