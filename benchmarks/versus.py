"""Few-shot GSM8K on a real model: both engines beside transformers' batched generation."""

import time
from pathlib import Path

import torch
import transformers
from scipy.stats import binomtest

from benchmarks.report import print_table
from nibbleflow.client.launch import EngineProcess
from nibbleflow.evaluate.replies import NEXT_QUESTION
from nibbleflow.evaluate.run import evaluate
from nibbleflow.evaluate.scorers.number import extract_answer
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.task import EvalTask


def run(model: Path, task: EvalTask, device: str, batch_size: int) -> None:
    """Answer the task with each engine that runs the model and with transformers, and print times and scores.

    No start-up is timed. All use bf16 on a GPU and fp32 on a CPU.
    """
    evaluations = {}
    for requested in ("auto", "reference"):
        if requested in evaluations:  # auto took it
            continue
        with EngineProcess(model, device, [f"--engine={requested}"]) as engine:
            name = engine.wait_until_ready().model_info()["engine"]
            with ModelServer(engine.url) as server:
                evaluations[name] = evaluate(server, task)
        print(f"The {name} engine took {evaluations[name].seconds:.1f} s.", flush=True)
    max_new_tokens = task.max_new_tokens
    texts, seconds = _generate_with_transformers(model, task.prompts(), max_new_tokens, device, batch_size)
    baseline_correct = [
        extract_answer(text) == problem.answer for text, problem in zip(texts, task.problems, strict=True)
    ]
    rows = [(f"nibbleflow, {name}", result.seconds, result.correct) for name, result in evaluations.items()]
    rows.append(
        (f"transformers {transformers.__version__}, batches of {batch_size}", seconds, sum(baseline_correct))
    )
    title = (
        f"{len(texts)} questions of {task.name}, {len(task.shots)} shots, {max_new_tokens} tokens, {device}"
    )
    print_table(title, ["Generator", "Seconds", "Correct"], rows)
    for name, evaluation in evaluations.items():
        answers = evaluation.answers
        pairs = [(answer.correct, correct) for answer, correct in zip(answers, baseline_correct, strict=True)]
        gained = pairs.count((True, False))
        lost = pairs.count((False, True))
        num_identical = sum(answer.output == text for answer, text in zip(answers, texts, strict=True))
        p_value = binomtest(gained, gained + lost).pvalue if gained + lost else 1.0
        print(f"\n{name}: {seconds / evaluation.seconds:.1f} times faster;", end=" ")
        print(f"{num_identical} identical answers;", end=" ")
        print(f"{gained} gained and {lost} lost (two-sided exact p = {p_value:.2f}).", flush=True)


def _generate_with_transformers(
    folder: Path, prompts: list[str], max_new_tokens: int, device: str, batch_size: int
) -> tuple[list[str], float]:
    """Return the completions and the seconds that they took.

    It does what a careful user would: it sorts prompts by length, and stops at the stop string.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device)
    stop = transformers.StoppingCriteriaList([transformers.StopStringCriteria(tokenizer, NEXT_QUESTION)])
    # cuDNN's attention builds a plan for every new length, which makes generation several times slower.
    torch.backends.cuda.enable_cudnn_sdp(False)

    def generate(texts: list[str], new_tokens: int) -> list[str]:
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(device)
        tokens = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, stopping_criteria=stop)
        decoded = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [text.partition(NEXT_QUESTION)[0] for text in decoded]

    generate(["Warming", "Warming up"], 2)
    ordered = sorted(prompts, key=len)
    answers = {}
    started = time.perf_counter()
    for start in range(0, len(ordered), batch_size):
        batch = ordered[start : start + batch_size]
        answers |= zip(batch, generate(batch, max_new_tokens), strict=True)
    return [answers[prompt] for prompt in prompts], time.perf_counter() - started
