"""SGLang's own GSM8K client, unchanged."""

import os
import subprocess
import sys

import httpx

from tests.support.engine import ONE_SERVER, generate
from tests.support.questions import write_jsonl

pytestmark = ONE_SERVER


def test_few_shot_gsm8k_gets_the_answers_that_generate_gives(peers, engine, http, tmp_path):
    rows = [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(8)]
    flags = [
        "--host=http://127.0.0.1",
        f"--port={httpx.URL(engine.url).port}",
        "--num-shots=2",
        "--max-new-tokens=24",
    ]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "sglang.test.few_shot_gsm8k",
            f"--data-path={write_jsonl(tmp_path / 'q.jsonl', rows)}",
            *flags,
        ],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(peers), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"},
    )
    assert done.returncode == 0 and "Accuracy: " in done.stdout, done.stderr
    shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows[:2])
    prompts = [f"{shots}Question: {row['question']}\nAnswer:" for row in rows]
    replies = generate(http, {"max_new_tokens": 24, "ignore_eos": False}, text=prompts)
    transcript = (tmp_path / "tmp_output_gsm8k.txt").read_bytes().decode()
    assert all(
        reply["text"] and prompt + reply["text"] in transcript
        for prompt, reply in zip(prompts, replies, strict=True)
    )
