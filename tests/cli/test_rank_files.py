"""Checkpoints that other libraries wrote as a file for each rank."""

import shutil

import pytest
from tools import DATA, convert, entries, inspect, read

SAMPLES = DATA / "by-rank"
NAMES = sorted(folder.name for folder in SAMPLES.iterdir())


def source_in(folder):
    return next(path for path in [folder / "run", folder / "checkpoint"] if path.exists())


def rank_files(folder):
    patterns = ["*_states.pt", "model_optim_rng.pt", "*_rank_?.pt", "shard-*", "*.distcp"]
    return sorted(file for pattern in patterns for file in folder.rglob(pattern))


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_converts_bit_exactly(name, tmp_path):
    source, out = source_in(SAMPLES / name), tmp_path / "out.safetensors"
    assert ("every checksum holds" in inspect("verify", source).stdout) != name.startswith("dcp")
    convert(source, out)
    assert read(out) == read(SAMPLES / name / "expected.safetensors")
    for form in ["shardkeep", "dcp"]:
        convert(source, tmp_path / form, "--to", form, "--ranks", 2, "--shard", "*weight=-1")
        convert(tmp_path / form, out, "--overwrite")
        assert read(out).items() >= read(SAMPLES / name / "expected.safetensors").items()
    assert inspect("diff", source, tmp_path / "shardkeep").stdout == "identical\n"


@pytest.mark.parametrize("stage", [2, 3])
def test_zeros_moments_are_joined(stage, tmp_path):
    sample, out = SAMPLES / f"deepspeed-zero{stage}-2rank-fp32", tmp_path / "out.safetensors"
    rename = r"^optimizer\.state\.(.*)\.(\w+)$=\2.\1"
    convert(sample / "run", out, "--include", "*.exp_avg*", "--rename", rename)
    assert read(out) == read(sample / "expected_optimizer.safetensors")


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_or_cut_file_is_named(name, tmp_path, out):
    source = shutil.copytree(source_in(SAMPLES / name), tmp_path / "source")
    files = rank_files(source)
    assert len(files) > 1
    for file in files:
        contents = file.read_bytes()
        file.write_bytes(contents[:-9])
        assert file.name in convert(source, out, status=1).stderr
        file.unlink()
        if not file.name.startswith("shard-00003"):
            assert file.name[:11] in convert(source, out, status=1).stderr
        file.write_bytes(contents)
    assert not out.exists()


def test_a_stale_shard_of_dcp_is_named_and_one_shard_is_not_the_whole(tmp_path):
    source = shutil.copytree(SAMPLES / "dcp-hf-sharded-3rank/checkpoint", tmp_path / "source")
    last = rank_files(source)[-1]
    shutil.copy(last, last.with_name(last.name.replace("00003", "00004")))
    assert "shard-00004" in inspect("list", source, status=1).stderr
    assert "one rank's parts" in convert(last, tmp_path / "out", status=1).stderr


def test_damage_in_a_flat_partition_fails_the_conversion(tmp_path, out):
    sample = SAMPLES / "deepspeed-zero3-2rank-fp32"
    source = shutil.copytree(sample / "run", tmp_path / "source")
    file = source / "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    contents = bytearray(file.read_bytes())
    last_of_a_weight = read(sample / "expected.safetensors")["fc1.weight"][2][-8:]
    contents[contents.index(last_of_a_weight)] ^= 1
    file.write_bytes(contents)
    assert "wrong CRC" in convert(source, out, "--include", "fc1.*", status=1).stderr
    assert not out.exists()


@pytest.mark.parametrize(
    "name", ["mp_rank_01_model_states.pt", "layer_0_expert_0_mp_rank_00_model_states.pt"]
)
def test_model_parallel_deepspeed_is_refused(name, tmp_path, out):
    source = shutil.copytree(SAMPLES / "deepspeed-zero2-2rank-fp32/run", tmp_path / "source")
    (source / "global_step3" / name).touch()
    assert "expert parallelism" in convert(source, out, status=1).stderr


def test_the_folders_of_lightning_and_the_trainer_lead_to_deepspeeds(tmp_path, out):
    sample = SAMPLES / "deepspeed-zero3-2rank-fp32"
    step = shutil.copytree(sample / "run", tmp_path / "trainer/checkpoint-3")
    (step / "latest").write_text("global_step3\r\n", "utf-8-sig")
    (step / "config.json").write_text("{}")
    convert(step.parent, out, "--to", "safetensors")
    assert read(out) == read(sample / "expected.safetensors")
    assert (out / "config.json").exists()

    shutil.copytree(sample / "run", tmp_path / "lightning/last.ckpt")
    assert "such as 'last.ckpt'" in inspect("list", tmp_path / "lightning", status=1).stderr
    assert "embed.weight" in entries(tmp_path / "lightning/last.ckpt")


def test_a_model_file_beside_a_tracker_still_opens(tmp_path):
    model = DATA / "torchsave-torch213-tied/pytorch_model.bin"
    step = shutil.copytree(SAMPLES / "deepspeed-zero3-2rank-fp32/run", tmp_path / "step")
    (tmp_path / "out/logs/latest").mkdir(parents=True)
    for copy in [step / "adapter_model.bin", tmp_path / "out/model.pt"]:
        shutil.copy(model, copy)
        assert inspect("diff", model, copy.parent).stdout == "identical\n"
