"""The OpenAI routes, through the `openai` client."""

import openai
import pytest
import transformers

from nibbleflow.checkpoint.chat import ChatConfig, read_chat
from nibbleflow.engine.server.chat_template import render_chat
from nibbleflow.errors import UsageError
from tests.support.engine import ONE_SERVER
from tests.support.models import copy_of, editing_json

pytestmark = ONE_SERVER
MESSAGES = [{"role": "user", "content": "Hi <b> é"}, {"role": "assistant", "content": "Well, "}]


@pytest.fixture(scope="module")
def client(engine):
    with openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def native(engine, text, **options):
    return engine.client.generate([text], {"temperature": 0, "max_new_tokens": 16}, **options)[0]


def test_completions_are_generate(engine, client):
    (model,) = client.models.list()
    expected = native(engine, "Hello", return_logprob=True, logprob_start_len=0)
    reply = client.completions.create(
        model=model.id, prompt=["Hello"], temperature=0, n=2, echo=True, logprobs=2
    )
    assert [choice.text for choice in reply.choices] == ["Hello" + expected["text"]] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.choices[1].finish_reason) == (
        5,
        32,
        "length",
    )
    scored = expected["meta_info"]["input_token_logprobs"] + expected["meta_info"]["output_token_logprobs"]
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(
        [row[0] for row in scored[1:]], abs=1e-4
    )


def test_a_streamed_completion_adds_up_to_the_plain_one(client):
    request = {
        "model": "",
        "prompt": "<end>Hi",
        "n": 2,
        "seed": 3,
        "echo": True,
        "logprobs": 1,
        "max_tokens": 60,
    }
    whole = client.completions.create(**request, frequency_penalty=0.5)
    *chunks, last = client.completions.create(
        **request, frequency_penalty=0.5, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        assert choice.text.startswith("Hi") and choice.logprobs.text_offset[:3] == [0, 0, 1]
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [
            choice.finish_reason
        ]
        for field in ("tokens", "text_offset"):
            assert [x for piece in pieces for x in getattr(piece.logprobs, field)] == getattr(
                choice.logprobs, field
            )


def test_the_client_puts_a_streamed_chat_together(client):
    request = {
        "model": "",
        "messages": MESSAGES[:1],
        "seed": 3,
        "max_tokens": 60,
        "logprobs": True,
        "top_logprobs": 2,
    }
    (whole,) = client.chat.completions.create(**request).choices
    with client.chat.completions.stream(**request) as stream:
        (joined,) = stream.until_done().current_completion_snapshot.choices
    assert (joined.message.role, joined.message.content) == ("assistant", whole.message.content)
    assert joined.finish_reason == whole.finish_reason
    assert [entry.token for entry in joined.logprobs.content][-9:] == [
        entry.token for entry in whole.logprobs.content
    ][-9:]


def test_a_reload_brings_its_chat_template_and_sampling_defaults(engine, client, tiny, tmp_path):
    def chat_reply(**sampling):
        reply = client.chat.completions.create(
            model="", messages=MESSAGES[:1], max_completion_tokens=16, **sampling
        )
        return reply.choices[0].message.content

    assert chat_reply(temperature=0) == native(engine, "user: Hi <b> é\n")["text"]
    ((folder := copy_of(tiny("qwen2"), tmp_path / "other")) / "chat_template.jinja").write_text(
        "{{ messages[0].content }}!"
    )
    with editing_json(folder / "generation_config.json") as config:
        config["top_k"] = 1
    engine.client.reload(folder)
    assert chat_reply() == native(engine, "Hi <b> é!")["text"]
    engine.client.reload(tiny("qwen2"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools is not supported"),
        ({"temperature": -1}, "temperature"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            "only text",
        ),
        ({"max_tokens": 5000}, "exceed the context"),
    ],
)
def test_what_we_lack_is_refused_by_name(client, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(**{"model": "", "messages": MESSAGES} | options)


@pytest.mark.parametrize("continue_last", [False, True])
def test_templates_render_as_in_transformers(smollm, continue_last):
    custom_template = """{{ bos_token }}
    {% for turn in messages %}
      {% if not turn.content %}{% continue %}{% endif %}
      {% generation %}{{ turn.role | tojson }}{{ turn.content | trim }}{% endgeneration %}{{ eos_token }}
    {% endfor %}{{ "<think>" if enable_thinking and add_generation_prompt }}"""
    chat = read_chat(smollm)
    apply = transformers.AutoTokenizer.from_pretrained(smollm).apply_chat_template
    template_options = {
        "continue_final_message": continue_last,
        "add_generation_prompt": not continue_last,
        "tokenize": False,
    }
    for template in (chat.template, custom_template):
        rendered = render_chat(
            ChatConfig(template, chat.special_tokens), MESSAGES, {"enable_thinking": True}, continue_last
        )
        assert rendered == apply(MESSAGES, chat_template=template, enable_thinking=True, **template_options)


@pytest.mark.parametrize(
    "template", [None, "{{ raise_exception('no') }}", "{{ messages.__class__.__mro__ }}", "{%"]
)
def test_a_template_that_cannot_render_is_a_refusal(template):
    with pytest.raises(UsageError, match="chat template"):
        render_chat(ChatConfig(template), MESSAGES, {}, False)
