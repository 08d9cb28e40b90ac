"""The programs and the code in the docs."""

import re
import shutil
import sys

import peft
import pytest
import torch
import transformers
from ranks import script_on_ranks
from tools import DATA, ROOT, run

EXAMPLES = ROOT / "docs/examples"


def torchrun(ranks, script, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return run(*launcher, f"--nproc-per-node={ranks}", EXAMPLES / script, *arguments).stdout


def forked(ranks, script, *arguments):
    """As torchrun, without the time that each of its processes takes to import PyTorch."""
    return script_on_ranks(ranks, EXAMPLES / script, *arguments)


def test_fsdp2_carries_on_with_another_number_of_ranks(tmp_path):
    shown = torchrun(2, "fsdp2.py", tmp_path, 12) + forked(1, "fsdp2.py", tmp_path, 16)
    steps, losses = zip(*re.findall(r"step (\d+) loss (\S+)", shown), strict=True)
    assert list(map(int, steps)) == list(range(1, 17))
    assert float(losses[12]) < float(losses[0]) * 0.7
    assert sorted(step.name for step in tmp_path.iterdir()) == ["step-15", "step-16"]


def test_a_job_that_loses_a_node_resumes_on_fewer_one_step_behind(tmp_path):
    with pytest.raises(AssertionError, match=r"ended with -9|rank 3|closed|reset"):
        forked(4, "tiers.py", tmp_path, 20, 14)
    shutil.rmtree(tmp_path / "node-3")
    resumed, ended = forked(3, "tiers.py", tmp_path, 20).splitlines()
    assert resumed == "resumed from step 13 on 3 nodes"
    assert ended == forked(2, "tiers.py", tmp_path / "unbroken", 20).strip()
    assert {step.name for step in (tmp_path / "root").iterdir()} >= {"step-20", "run-id"}


@pytest.mark.parametrize(
    ("script", "last"),
    [
        (EXAMPLES / "with_accelerate.py", "checkpoints/checkpoint_2"),
        (ROOT / "tests/compatibility/api/with_accelerate.py", "step-3"),
    ],
    ids=["hook", "manager"],
)
def test_accelerate_resumes_exactly_and_evaluates_each_example_once(tmp_path, script, last):
    unbroken = script_on_ranks(2, script, tmp_path, 3)
    assert int(re.fullmatch(r"(\d+) of 101 right, loss \S+\n", unbroken)[1]) > 90
    (tmp_path / last).rename(tmp_path / "aside")
    assert script_on_ranks(2, script, tmp_path, 3) == unbroken
    assert (tmp_path / last).exists()


def test_a_sharded_adapter_gives_the_logits_that_peft_does_and_goes_back_to_it(tmp_path):
    def logits(model):
        return model.eval()(torch.arange(8)[None]).logits.double().sum().item()

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(DATA / "hf-llama-tiny")

    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(base(), config).save_pretrained(tmp_path)
    expected = logits(peft.PeftModel.from_pretrained(base(), tmp_path))
    assert expected != logits(base())
    shown = forked(2, "lora.py", DATA / "hf-llama-tiny", tmp_path, tmp_path / "again")
    assert shown.split(":")[1].split() == [str(expected)] * 2
    assert logits(peft.PeftModel.from_pretrained(base(), tmp_path / "again")) == expected
