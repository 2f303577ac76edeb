"""vLLM's own OutputProcessor, fed by hand as its engine would feed it."""

from vllm import PoolingParams, SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from markertrace.runtime_patches.frontend import hooks

SUFFIX = "0123abcd"


class FrontEnd:
    def __init__(self, *listeners, tokenizer=None):
        self.processor = OutputProcessor(tokenizer, collect_stats=False)
        hooks.listen(self.processor, listeners)

    def add(self, name, prompt=(1, 2), online=False, resumable=False, pooling=False, **params):
        request = EngineCoreRequest(
            request_id=f"{name}-{SUFFIX}",
            external_req_id=name,
            prompt_token_ids=list(prompt),
            mm_features=None,
            sampling_params=None if pooling else SamplingParams(**params),
            pooling_params=PoolingParams() if pooling else None,
            arrival_time=0,
            lora_request=None,
            cache_salt=None,
            data_parallel_rank=None,
            resumable=resumable,
        )
        queue = RequestOutputCollector(request.params.output_kind, request.request_id) if online else None
        self.processor.add_request(request, None, queue=queue)
        return self.processor.request_states.get(request.request_id)

    def step(self, name, tokens, finish_reason=None, **fields):
        output = EngineCoreOutput(f"{name}-{SUFFIX}", list(tokens), finish_reason=finish_reason, **fields)
        return self.processor.process_outputs([output]).request_outputs

    def abort(self, name):
        self.processor.abort_requests([name], internal=False)
