"""What each kind of server is sent, and how its replies are read."""

import pytest

from nibbleflow.evaluate import run
from nibbleflow.evaluate.options import TaskOptions
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.task import load_task
from nibbleflow.options.common import HubOptions
from tests.support.questions import sums, write_jsonl
from tests.support.scripted import Script, knowing, serving

NEUTRAL = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
VLLM = {"/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}, "/version": {"version": "0.26.0"}}


def ask(respond, tmp_path, **options):
    dataset = str(write_jsonl(tmp_path / "q.jsonl", sums(0, 5)))
    task = load_task(TaskOptions(dataset=dataset, num_shots=0, fidelity_texts=0, **options), HubOptions())
    with serving(respond) as url, ModelServer(url) as server:
        return run.evaluate(server, task)


def with_routes(routes, script=lambda *_: (404, {})):
    return lambda path, body, headers: (200, routes[path]) if path in routes else script(path, body, headers)


@pytest.mark.parametrize("protocol", ["completion", "chat"])
def test_only_vllm_gets_neutral_values_that_openai_does_not_know(tmp_path, protocol):
    script = Script(knowing([]), is_sglang=False)
    assert ask(with_routes(VLLM, script), tmp_path, protocol=protocol).engine == "vLLM 0.26.0"
    assert script.bodies[-1].items() >= NEUTRAL.items()
    ask(script, tmp_path, protocol=protocol)
    assert not script.bodies[-1].keys() & NEUTRAL.keys()


def test_vllms_tokens_without_a_text_do_not_hide_each_other():
    entries = {
        "7": {"logprob": -9.0, "rank": 40, "decoded_token": " the"},
        "130": {"logprob": -0.5, "rank": 1, "decoded_token": ""},
        "131": {"logprob": -2.0, "rank": 2, "decoded_token": ""},
    }
    by_text = {"tokens": ["a", " the", "b"], "top_logprobs": [None, {" the": -9.0, "": -2.0}, {"b": -1.0}]}
    reply = {"choices": [{"logprobs": by_text, "prompt_logprobs": [None, entries]}]}
    with serving(with_routes(VLLM | {"/v1/completions": reply})) as url, ModelServer(url) as server:
        (position,) = server.prompt_logprobs("a the").positions
    assert position.token == " the"
    assert sorted(position.top_logprobs.values()) == [-9.0, -2.0, -0.5]


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_sglangs_router_is_asked_one_prompt_at_a_time(tmp_path, temperature):
    script = Script(knowing(range(3)))

    def router(path, body, headers):  # as sglang-router 0.3.2 answers
        if path == "/get_server_info":
            return 200, {"router_manager": True, "routers_count": 1, "workers_count": 1}
        if body and (isinstance(body["text"], list) or isinstance(body["sampling_params"], list)):
            return 422, "Failed to deserialize the JSON body into the target type"
        return script(path, body, headers)

    result = ask(router, tmp_path, temperature=temperature)
    assert (result.correct, result.engine) == (3, "SGLang's router")
    seeds = {body["sampling_params"].get("sampling_seed") for body in script.bodies}
    assert len(seeds) == (5 if temperature else 1)
