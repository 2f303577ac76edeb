"""What live verdicts add to a traced server, with no GPU: python -m benchmarks.live [step] [front] [loop]

The notes are made up, as the tracer's benchmark makes up slabs. All that then handles them is the real code, and the
front end is vLLM's own, with a real detokenizer.
"""

import asyncio
import gc
import pickle
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.metrics.stats import IterationStats
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from benchmarks.figures import machine, show
from benchmarks.fleet import BUDGET, MARKERS, OPEN, PROMPT, STOP, VOCABULARY, Traffic, modelless_tracer
from benchmarks.tracer import STEP_S
from markertrace.runtime_patches.frontend import hooks
from markertrace.runtime_patches.live import engine, front_hooks
from markertrace.runtime_patches.live.follower import Follower
from markertrace.runtime_patches.live.judging import LiveJudge
from markertrace.runtime_patches.live.listener import LiveListener
from markertrace.runtime_patches.live.metrics import MetricsListener
from markertrace.runtime_patches.live.worker import NotedOutput, NoteSender
from markertrace.runtime_patches.tracer import layout

#: Requests -> steps. A request lasts about 400, so each run has many that begin and end.
STEPS = {1: 20_000, 64: 2000, 256: 1200}
ROLES = {"turn_start": [154826, 154828], "turn_end": [154820, STOP], "tool_start": [154843], "tool_end": [154844]}
MAX_LENGTH = 1 << 18


class Worker:
    """The worker's and the engine's part of each step, with live verdicts or without."""

    def __init__(self, folder, requests, prompt=PROMPT):
        self._tracer, states = modelless_tracer(folder / f"live-{requests}", requests)
        self._tracer.admit = lambda *args: None  # the trace has a benchmark of its own
        self._sender, self._slots = NoteSender(self._tracer), torch.arange(requests)
        self._encoder, self._scheduler = MsgpackEncoder(), SimpleNamespace()
        self.traffic = Traffic(self._tracer, states, requests, prompt)

    def sample(self):
        """Leaves a step's notes where the observer's kernels would. Returns the names of the new requests."""
        traffic, observer = self.traffic, self._tracer.observer
        new_slots = traffic.waiting
        traffic.turn_over()
        slabs = traffic.next_slabs()
        rows, counts = slabs[:, layout.TOKEN].tolist(), slabs[:, layout.SAMPLED, 0].tolist()
        self._tokens = [tokens[:count] for tokens, count in zip(rows, counts, strict=True)]
        observer.begin_step()
        observer.notes.copy_(slabs)[:, layout.NOTED_STEP] = observer.step
        return [traffic.names[slot] for slot in new_slots]

    def send(self, is_live):
        """From the sampler's return to the message for the front end, which it returns."""
        result = SimpleNamespace(req_ids=self.traffic.names, sampled_token_ids=self._tokens)
        output = SimpleNamespace(get_output=lambda: result)
        if is_live:
            output = NotedOutput(output, self._sender.send(self._slots), self._tracer)
        tokens = pickle.loads(pickle.dumps(output.get_output().sampled_token_ids, pickle.HIGHEST_PROTOCOL))
        outputs = [
            EngineCoreOutput(name, new, finish_reason=FinishReason.STOP if new[-1] == STOP else None)
            for name, new in zip(self.traffic.names, tokens, strict=True)
        ]
        batch = EngineCoreOutputs(outputs=outputs)
        if is_live:
            engine.stamp_step(self._scheduler, {0: batch}, tokens)
        return self._encoder.encode(batch)


class Counter(LiveListener):
    """An output that came out unknown would have been quick for the wrong reason."""

    right = wrong = 0

    def output_judged(self, output, verdict):
        is_right = verdict.forced_indices == [BUDGET] * (verdict.length > BUDGET)
        self.right, self.wrong = self.right + is_right, self.wrong + (not is_right)


class FrontEnd:
    """vLLM's OutputProcessor as a traced server has it, with live verdicts or without."""

    def __init__(self, tokenizer, is_live, output_kind):
        self._processor = OutputProcessor(tokenizer, collect_stats=True)
        self._decoder = MsgpackDecoder(EngineCoreOutputs)
        self._params = SamplingParams(
            max_tokens=4096, thinking_token_budget=BUDGET, stop_token_ids=[STOP], output_kind=output_kind
        )
        self._queues, self.counter = {}, Counter()
        listeners = []
        if is_live:
            model = SimpleNamespace(max_model_len=MAX_LENGTH)
            listeners = [
                Follower(
                    LiveJudge(MARKERS, ROLES), model, [self.counter, MetricsListener("model")], shows_verdicts=True
                )
            ]
            front_hooks.read_notes(self._processor, *listeners)
        hooks.listen(self._processor, listeners)

    def add(self, name, prompt):
        request = EngineCoreRequest(
            request_id=name,
            external_req_id=name,
            prompt_token_ids=prompt,
            mm_features=None,
            sampling_params=self._params,
            pooling_params=None,
            arrival_time=0,
            lora_request=None,
            cache_salt=None,
            data_parallel_rank=None,
        )
        self._queues[name] = RequestOutputCollector(self._params.output_kind, name)
        self._processor.add_request(request, None, queue=self._queues[name])

    def process(self, message):
        self._processor.process_outputs(self._decoder.decode(message).outputs, 0.0, IterationStats())

    def read(self):
        """What the requests' own tasks do between steps. It is not timed."""
        for name, queue in list(self._queues.items()):
            if (result := queue.get_nowait()) and result.finished:
                del self._queues[name]


def word_tokenizer():
    tokenizer = Tokenizer(models.BPE({f"Ġw{token}": token for token in range(VOCABULARY)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def timed(call, *args):
    before = time.thread_time()
    call(*args)
    return time.thread_time() - before


def step(folder):
    chance = random.Random(0)
    for requests, step_s in STEP_S.items():
        worker, spent = Worker(folder, requests), {False: 0.0, True: 0.0}
        for _ in range(STEPS[requests]):
            worker.sample()
            for is_live in chance.sample([False, True], 2):
                spent[is_live] += timed(worker.send, is_live)
        added = (spent[True] - spent[False]) / STEPS[requests]
        name = f"{requests} requests: worker and engine, of a {step_s * 1e3:.0f} ms step"
        show(name, 100 * added / step_s, 1, "%", f"{added * 1e6:.0f} us")


def front(folder):
    tokenizer = word_tokenizer()
    for label, kind in (("streamed", RequestOutputKind.DELTA), ("whole", RequestOutputKind.FINAL_ONLY)):
        for requests in STEP_S:
            own, live = _front_end_seconds(Worker(folder, requests), tokenizer, kind, STEPS[requests])
            detail = f"{(live - own) * 1e6:.1f} us on {own * 1e6:.0f} us a step"
            show(f"{requests} requests, {label}: on top of output processing", 100 * (live / own - 1), 10, "%", detail)


def _front_end_seconds(worker, tokenizer, output_kind, steps):
    """For each step, without live verdicts and with: admissions, decoding the message, and processing it."""
    chance = random.Random(0)
    fronts = {is_live: FrontEnd(tokenizer, is_live, output_kind) for is_live in (False, True)}
    spent = dict.fromkeys(fronts, 0.0)
    for _ in range(steps):
        new_names = worker.sample()
        messages = {is_live: worker.send(is_live) for is_live in fronts}
        for is_live in chance.sample(list(fronts), 2):
            spent[is_live] += sum(timed(fronts[is_live].add, name, worker.traffic.prompt) for name in new_names)
            spent[is_live] += timed(fronts[is_live].process, messages[is_live])
            fronts[is_live].read()
    assert fronts[True].counter.right and not fronts[True].counter.wrong
    return spent[False] / steps, spent[True] / steps


def loop(folder):
    """The prompt's only marker is its first token, so no search of it can stop early."""
    worker = Worker(folder, 1, prompt=100_000)
    prompt = [OPEN, *worker.traffic.prompt[:-1]]
    front_end = FrontEnd(None, is_live=True, output_kind=RequestOutputKind.FINAL_ONLY)
    longest = [asyncio.run(_longest_turn(worker, front_end, prompt)) * 1e3 for _ in range(30)]
    assert front_end.counter.right == len(longest)
    name = "a prompt of 100,000 tokens: longest turn of the event loop"
    show(name, statistics.median(longest), 1, " ms", f"the median request; {max(longest):.2f} ms at worst")


async def _longest_turn(worker, front_end, prompt):
    """Of one request, from its admission to its verdict. Each turn includes vLLM's own work in it."""
    (name,) = worker.sample()
    turns = [timed(front_end.add, name, prompt)]
    while True:
        before = time.thread_time()
        await asyncio.sleep(0)
        turns += [time.thread_time() - before, timed(front_end.process, worker.send(is_live=True))]
        if worker.traffic.waiting:
            return max(turns)
        worker.sample()


if __name__ == "__main__":
    parts = {"step": step, "front": front, "loop": loop}
    print(machine())
    torch.set_num_threads(1)  # as in vLLM's workers
    gc.freeze()  # as vLLM does once it has started
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or parts:
            parts[part](Path(scratch))
