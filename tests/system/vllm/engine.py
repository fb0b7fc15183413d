"""A real vLLM engine in a process of its own, forked after the imports to save their time."""

import multiprocessing
import os
import traceback
from contextlib import contextmanager
from typing import NamedTuple

import cloudpickle
import vllm
import vllm.entrypoints.llm
import vllm.v1.engine.core

import tests.system.vllm.cpu.worker  # noqa: F401

PAGE = 16
_OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 512,
    "block_size": PAGE,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 64 << 20,
    "skip_tokenizer_init": True,
}


class Answer(NamedTuple):
    tokens: list
    cached: int
    """How many of the prompt's tokens were not computed."""


class EngineFailed(Exception):
    """Has the traceback from the engine's process."""


class Engine:
    def __init__(self, pipe):
        self._pipe = pipe

    def call(self, function):
        """Return `function(llm)`, run in the engine's process."""
        self._pipe.send_bytes(cloudpickle.dumps(function))
        return self.result()

    def result(self):
        error, value = self._pipe.recv()
        if error:
            raise EngineFailed(error)
        return value

    def generate_all(self, prompts, count=8, salt=None, settle=True, **options):
        """Decode greedily. With `settle`, then let the engine finish its stores."""
        inputs = [{"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {}) for tokens in prompts]
        return self.call(lambda llm: _generate(llm, inputs, count, settle, options))

    def generate(self, tokens, count=8, **options):
        return self.generate_all([tokens], count, **options)[0]


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


def _generate(llm, inputs, count, settle, options):
    sampling = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    outputs = llm.generate(inputs, sampling, use_tqdm=False, **options)
    core = core_of(llm)
    while settle and (core.scheduler.has_requests() or core.batch_queue):
        core.step_fn()
    assert all(output.outputs[0].finish_reason == "length" for output in outputs)
    return [Answer(list(output.outputs[0].token_ids), output.num_cached_tokens) for output in outputs]


def _serve(pipe, options, variables, before):
    os.environ.update({"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | variables)
    try:
        before()
        llm = vllm.LLM(**_OPTIONS | options)
    except Exception:
        pipe.send((traceback.format_exc(), None))
        return
    pipe.send((None, None))
    while function := cloudpickle.loads(pipe.recv_bytes()):
        try:
            pipe.send((None, function(llm)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
    llm.llm_engine.engine_core.shutdown()


@contextmanager
def running(model, *, variables=None, before=lambda: None, **options):
    """Start an engine with these options of `vllm.LLM`, and shut it down at the end. `before` runs in its process."""
    ours, theirs = multiprocessing.Pipe()
    arguments = theirs, {"model": model} | options, variables or {}, before
    (process := multiprocessing.get_context("fork").Process(target=_serve, args=arguments)).start()
    theirs.close()
    try:
        (engine := Engine(ours)).result()
        yield engine
        ours.send_bytes(cloudpickle.dumps(None))
        process.join(60)
    finally:
        process.kill()
        process.join()
