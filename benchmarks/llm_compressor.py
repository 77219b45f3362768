"""Quantizes a model to NVFP4 with llm-compressor, for `benchmarks.recipes --others`.

Run `python -m benchmarks.llm_compressor` in an environment that has llm-compressor, which needs older
libraries than nibbleflow's tests do. It gets nibbleflow's built-in calibration text.
"""

import argparse
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

CALIBRATION = Path(__file__).parents[1] / "nibbleflow/quantize/calibration.txt"
MAX_SEQUENCE_LENGTH = 512

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("--observer", help="how weight scales are chosen, such as nvfp4_expanded_imatrix")
    parser.add_argument("--damping", type=float, default=0.01)
    parser.add_argument("--smoothquant", type=float, help="SmoothQuant's strength, if it is to run first")
    parser.add_argument("--awq", action="store_true", help="run AWQ's search for scales first")
    arguments = parser.parse_args()

    scheme = preset_name_to_scheme("NVFP4", ["Linear"])
    scheme.weights.observer = arguments.observer or scheme.weights.observer
    recipe = [
        GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"], dampening_frac=arguments.damping)
    ]
    if arguments.smoothquant:
        recipe.insert(0, SmoothQuantModifier(smoothing_strength=arguments.smoothquant))
    if arguments.awq:
        if not torch.cuda.is_available():  # its AWQ pins memory, which needs a GPU
            torch.Tensor.pin_memory = lambda tensor: tensor
        recipe.insert(0, AWQModifier())

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    texts = [text.strip() for text in CALIBRATION.read_text().split("\n\n")]
    dataset = Dataset.from_dict(dict(tokenizer(texts, truncation=True, max_length=MAX_SEQUENCE_LENGTH)))
    # A CPU multiplies in bf16 several times slower.
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    oneshot(
        model=model, processor=tokenizer, dataset=dataset, recipe=recipe, num_calibration_samples=len(texts)
    )
    model.save_pretrained(arguments.out, save_compressed=True)
    tokenizer.save_pretrained(arguments.out)
