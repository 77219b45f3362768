"""Output folders that a real transformers Trainer wrote."""

import shutil

import pytest
import torch

from nibbleflow.checkpoint.verify import manifest_for
from nibbleflow.errors import CheckpointError, NibbleflowError
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.locate import locate, locate_source
from tests.support.adapters import load, logits, train
from tests.support.models import write_model

MODEL_FILES = {"config.json", "generation_config.json", "model.safetensors"}
TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base"), dtype=torch.float32)


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    from transformers import AutoTokenizer

    return train(load(base), tmp_path_factory.mktemp("run"), AutoTokenizer.from_pretrained(base))


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.args.output_dir, tmp_path / "run")


def test_the_latest_complete_checkpoint_stands_in_for_a_final_model(trained, run):
    snapshot = locate_source(str(run), None, HubOptions(), None)
    assert (snapshot.path, snapshot.lineage.checkpoint) == (run / "checkpoint-10", "checkpoint-10")
    (run / "checkpoint-10/trainer_state.json").unlink()
    assert locate(str(run)).lineage.checkpoint == "checkpoint-5"
    (run / "checkpoint-5/trainer_state.json").unlink()
    with pytest.raises(NibbleflowError, match="none of its checkpoints"):
        locate(str(run))
    trained.save_model(run)
    assert (locate(str(run)).path, locate(str(run)).lineage) == (run, None)


def test_the_choice_of_a_checkpoint_is_logged_once(run, caplog):
    with caplog.at_level("INFO", "nibbleflow"):
        locate(str(run))
        locate(str(run))
    assert caplog.text.count("latest complete checkpoint is used: checkpoint-10") == 1


def test_the_trainers_state_is_no_part_of_the_model(run):
    folder = run / "checkpoint-10"
    assert (folder / "optimizer.pt").is_file() and (folder / "training_args.bin").is_file()
    assert manifest_for(folder).files.keys() == MODEL_FILES | TOKENIZER_FILES


def test_only_the_model_is_downloaded_from_a_bucket(run, bucket):
    for path in run.glob("*/*"):
        bucket.upload_file(str(path), str(path.relative_to(run.parent)))
    snapshot = locate_source(f"s3://{bucket.name}/run/", None, HubOptions(), None)
    assert snapshot.model == f"s3://{bucket.name}/run/checkpoint-10"
    assert {path.name for path in snapshot.path.iterdir()} == MODEL_FILES | TOKENIZER_FILES
    assert manifest_for(snapshot.path).version == manifest_for(run / "checkpoint-10").version


def test_a_run_without_a_tokenizer_is_refused(base, tmp_path):
    train(load(base), tmp_path)
    with pytest.raises(
        CheckpointError, match=r"(?s)checkpoint-10.*tokenizer.json: missing.*processing_class"
    ):
        locate_source(str(tmp_path), None, HubOptions(), None)


def test_a_lora_run_is_merged_from_its_latest_checkpoint(base, tmp_path):
    import peft

    model = peft.get_peft_model(
        load(base), peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    )
    train(model, tmp_path)
    snapshot = locate_source(str(tmp_path), None, HubOptions(), None)
    assert (snapshot.lineage.checkpoint, snapshot.lineage.base.model) == ("checkpoint-10", str(base))
    assert (logits(model.eval()) - logits(load(base))).abs().max() > 0.1
    torch.testing.assert_close(logits(load(snapshot.path)), logits(model), atol=2e-4, rtol=0)
