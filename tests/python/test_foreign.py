"""What the installed PyTorch writes is read, and what is written for it, it reads."""

import argparse
import collections
import enum
import json
import os
import pathlib
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import describe, on_ranks, refusal
from tools import DATA, convert, entries, inspect, peak_mebibytes
from torch.distributed.checkpoint import _extension, state_dict
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DTYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64"
DTYPES += " complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"


class Colour(enum.Enum):
    RED = 1


def tensors(dtypes=DTYPES):
    torch.manual_seed(0)
    base = torch.randn(600, 700)
    raw = torch.randint(0, 2, (3, 16), dtype=torch.uint8)
    return {name: raw.clone().view(getattr(torch, name)) for name in dtypes.split()} | {
        "plain": base,
        "transposed": base.t(),
        "stepped": base[5::7, 3::2],
        "columns": base[:, 100:650],
        "expanded": base[9].expand(4, 700),
        "channels_last": torch.randn(4, 30, 50, 60).to(memory_format=torch.channels_last),
        "scalar": base[3, 3],
        "empty": torch.ones(0, 8),
        "parameter": torch.nn.Parameter(torch.ones(2)),
    }


def values():
    return {
        "numbers": (None, True, -1, 2**31, -(2**64), 0.1, 1j, "é世", b"\0\xff", bytearray(b"a")),
        "containers": ({1, 2}, collections.deque([1], 3), collections.Counter("aab"), [[1], ()]),
        "ordered": (collections.OrderedDict(b=1, a={(1, 2): 3}),),
        "torch": (torch.bfloat16, torch.device("cuda", 1), pathlib.Path("/a/b")),
        "numpy": (np.arange(6, dtype="u4").reshape(2, 3), np.float32(2), np.bool_(True)),
    }


def flat(state):
    return describe(state)[1]


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_torch_save_is_read_whole(path, zipped, protocol):
    nested = {"nested": {3: [torch.ones(2), "a", (torch.zeros(1), {})]}}
    state = (tensors() if zipped else tensors("bool bfloat16 int64")) | values() | nested
    torch.save(state, path, _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    assert flat(shardkeep.read(path)) == flat(state)
    assert ("no checksums" in inspect("verify", path).stdout) != zipped


@pytest.mark.parametrize("compress", [False, True])
def test_dcp_is_read_whole_and_what_is_written_for_it_is_the_same(tmp_path, compress):
    state = tensors() | values() | {"nested": {"a.b": [torch.ones(2), {"c": 1}]}}
    extensions = [_extension.ZStandard()] if compress else None
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "a", _extensions=extensions))
    assert flat(shardkeep.read(tmp_path / "a")) == flat(state)
    convert(tmp_path / "a", tmp_path / "b", "--ranks", 3, "--shard", "*=-1")
    convert(tmp_path / "b", tmp_path / "c", "--to", "dcp", "--ranks", 2, "--shard", "*=0")
    dcp_to_torch_save(tmp_path / "c", tmp_path / "d.pt")
    assert flat(torch.load(tmp_path / "d.pt", weights_only=False)) == flat(state)


def test_fp4_is_counted_in_pairs(tmp_path):
    state = {"w": torch.arange(24, dtype=torch.uint8).view(4, 6).view(torch.float4_e2m1fn_x2)}
    torch.save(state, tmp_path / "a.pt")
    assert entries(tmp_path / "a.pt")["w"]["shape"] == [4, 12]
    convert(tmp_path / "a.pt", tmp_path / "b", "--to", "dcp")
    loaded = {"w": torch.empty_like(state["w"])}
    dcp.load(loaded, checkpoint_id=tmp_path / "b")
    assert describe(loaded) == describe(shardkeep.read(tmp_path / "b")) == describe(state)


def test_an_unknown_class_stays_opaque_and_comes_back_whole(tmp_path):
    arguments = argparse.Namespace(layers=2, colour=Colour.RED, mask=torch.ones(3))
    torch.save({"w": torch.arange(3), "args": arguments}, tmp_path / "a.pt")
    state = shardkeep.read(tmp_path / "a.pt")
    assert state["w"].tolist() == [0, 1, 2]
    assert (state["args"].name, state["args"].state["layers"]) == ("argparse.Namespace", 2)
    assert isinstance(state["args"].state["colour"], shardkeep.Opaque)
    shardkeep.save(state, tmp_path / "b")
    convert(tmp_path / "b", tmp_path / "c", "--to", "dcp")
    loaded = {"args": None}
    dcp.load(loaded, checkpoint_id=tmp_path / "c")
    assert describe(vars(loaded["args"])) == describe(vars(arguments))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_pickled_module_gives_its_state_dict(path, zipped):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.BatchNorm1d(3))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    torch.save(model, path, _use_new_zipfile_serialization=zipped)
    assert flat(shardkeep.read(path)) == flat(model.state_dict())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, dtype=torch.complex128), "ComplexDouble"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
    ],
)
def test_a_tensor_of_another_kind_is_named_and_spares_the_rest(tmp_path, make, words):
    torch.save({"odd": make(), "w": torch.ones(2)}, tmp_path / "a.pt")
    message = convert(tmp_path / "a.pt", tmp_path / "b.safetensors", status=1).stderr
    assert all(word in message for word in ["'odd'", words, "--exclude"])
    convert(tmp_path / "a.pt", tmp_path / "b.safetensors", "--exclude", "odd")
    assert words in refusal("UNSUPPORTED", shardkeep.read, tmp_path / "a.pt")
    state = {"w": torch.zeros(2)}
    shardkeep.load(state, tmp_path / "a.pt")
    assert state["w"].tolist() == [1, 1]


def test_dcp_with_safetensors_inside_opens(path):
    state = {"w": torch.arange(99.0), "b": torch.tensor(True), "e": torch.ones(0), "step": 7}
    writer = dcp.FileSystemWriter(path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(state, storage_writer=writer)
    assert describe(shardkeep.read(path)) == describe(state)
    assert "no checksums" in inspect("verify", path).stdout


def write_for_hugging_face(top):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    whole = {"a": torch.arange(35.0).view(5, 7), "b": torch.arange(4), "c": torch.ones(1, 2)}
    cuts = {"a": Shard(1), "b": Replicate(), "c": Shard(0)}
    state = {name: distribute_tensor(whole[name], mesh, [cut]) for name, cut in cuts.items()}
    for name, options in {
        "plain": {},
        "shards": {"save_distributed": True, "fqn_to_index_mapping": {"a": 1, "b": 2, "c": 2}},
    }.items():
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(top / name), **options))
    return describe(whole)


def test_what_dcp_writes_for_hugging_face_opens_unless_its_ranks_overwrote_it(tmp_path):
    whole = on_ranks(1, write_for_hugging_face, tmp_path / "1")[0]
    on_ranks(2, write_for_hugging_face, tmp_path / "2")
    for name in ["1/plain", "1/shards", "2/shards"]:
        assert describe(shardkeep.read(tmp_path / name)) == whole
    with pytest.raises(shardkeep.Error, match=r"overwrote|damaged|but it is not"):
        shardkeep.read(tmp_path / "2/plain")


@pytest.mark.parametrize("is_zip", [False, True])
def test_pickle_protocol_1_gives_what_protocol_2_does(tmp_path, is_zip):
    numbers = [True, False, 2**31, -(2**31) - 1, 2**63 - 1, -(2**63), 2**63, -(2**63) - 1, 2**200]
    state = {"model": torch.nn.BatchNorm1d(2), "args": argparse.Namespace(n=numbers), "b": b"\xff"}
    for protocol in (1, 2):
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
        torch.save(state, tmp_path / f"{protocol}.pt", **options)
    assert inspect("diff", tmp_path / "1.pt", tmp_path / "2.pt").stdout == "identical\n"
    assert repr(shardkeep.read(tmp_path / "1.pt")["args"].state) == repr({"n": numbers})


@pytest.mark.parametrize("save", [torch.save, lambda state, to: dcp.save(state, checkpoint_id=to)])
def test_files_without_crcs_are_read(path, save):
    torch.serialization.set_crc32_options(False)
    try:
        save({"w": torch.ones(2)}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert shardkeep.read(path)["w"].tolist() == [1, 1]
    assert "no checksums" in inspect("verify", path).stdout


def test_a_flipped_bit_never_reaches_a_destination(path):
    dcp.save({"w": torch.ones(1000, 1000)}, checkpoint_id=path)
    with (path / "__0_0.distcp").open("r+b") as file:
        file.seek(3_900_000)
        file.write(b"x")
    first_row = shardkeep.Shard(torch.zeros(1, 1000), [1000, 1000], [0, 0])
    assert "CRC" in refusal("CORRUPT", shardkeep.load, {"w": first_row}, path)
    assert not first_row.tensor.any()


def test_a_large_compressed_item_stays_within_the_memory(tmp_path):
    state = {"w": torch.arange(2**25, dtype=torch.int32).remainder(999).view(4096, -1).t()}
    writer = dcp.FileSystemWriter(tmp_path / "a", _extensions=[_extension.ZStandard()])
    dcp.save(state, storage_writer=writer)
    assert peak_mebibytes(tmp_path / "a", tmp_path / "b.safetensors", "--memory", "8MiB") <= 40
    assert torch.equal(shardkeep.read(tmp_path / "b.safetensors")["w"], state["w"])
    nowhere = {"env": os.environ | {"TMPDIR": str(tmp_path / "none")}, "status": 1}
    assert "TMPDIR" in convert(tmp_path / "a", tmp_path / "c", **nowhere).stderr


@pytest.mark.parametrize("folder", sorted(DATA.glob("dcp-*")), ids=lambda folder: folder.name)
def test_the_values_of_other_versions_are_carried_over(folder, path):
    convert(folder, path)
    paths = {name: entry["path"] for name, entry in entries(path).items()}
    state = shardkeep.read(path)
    for name, text in json.loads((folder / "expected_objects.json").read_text()).items():
        item = state
        for step in paths[name]:
            item = item[step]
        assert repr(item) == text


@pytest.mark.parametrize("name", ["common.pt", "meta.pt"])
def test_the_common_file_of_megatron_or_lightning_is_carried_over(path, name):
    shutil.copytree(DATA / "megatron-dense-tp2/ckpt", path)
    torch.save({"iteration": 20, "scale": torch.ones(1)}, path / name)
    state = shardkeep.read(path)
    assert (state["iteration"], state["scale"].item()) == (20, 1)


def load_with_stock_dcp(path):
    mesh = init_device_mesh("cpu", (2,))
    w = distribute_tensor(torch.zeros(7, 10), mesh, [Shard(1)])
    scheduler = {"last_epoch": 0, "base_lrs": [], "groups": [{"a": 0}]}
    state = {"model": {"w": w, "tied": torch.zeros(7, 10)}, "scheduler": scheduler}
    dcp.load(state, checkpoint_id=path)
    return w.full_tensor().tolist(), state["model"]["tied"].tolist(), scheduler


def test_stock_dcp_loads_our_output_on_two_ranks(tmp_path):
    w = torch.arange(70.0).view(7, 10)
    scheduler = collections.OrderedDict(last_epoch=5, base_lrs=[0.1], groups=[{"a": 1}])
    shardkeep.save({"model": {"w": w, "tied": w}, "scheduler": scheduler}, tmp_path / "a")
    convert(tmp_path / "a", tmp_path / "b", "--to", "dcp", "--ranks", 3, "--shard", "*.w=0")
    found = on_ranks(2, load_with_stock_dcp, tmp_path / "b")
    assert found == [(w.tolist(), w.tolist(), scheduler)] * 2


def make_trainer():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters())


def step(model, optimizer):
    model(torch.ones(5)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    whole = [p.full_tensor() if dist.is_initialized() else p for p in model.parameters()]
    return describe(whole)


def train_with_stock_dcp(path):
    model, optimizer = make_trainer()
    optimizer.param_groups[0]["lr"] = 0.5
    step(model, optimizer)
    weights, moments = state_dict.get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": moments, "step": 1}, checkpoint_id=path)
    return step(model, optimizer)


def resume(path):
    model, optimizer = make_trainer()
    state = {"model": model, "optim": optimizer, "step": 0}
    assert not shardkeep.load(state, path).unused
    assert state["step"] == 1
    return step(model, optimizer)


def test_a_trainer_resumes_from_stock_dcp_on_another_layout(path):
    expected = on_ranks(2, train_with_stock_dcp, path)[0]
    assert on_ranks(4, resume, path)[0] == resume(path) == expected


@pytest.mark.parametrize("save", [torch.save, lambda state, to: dcp.save(state, checkpoint_id=to)])
def test_a_sharded_trainer_resumes_from_plain_state_dicts(path, save):
    model, optimizer = make_trainer()
    step(model, optimizer)
    save({"model": model.state_dict(), "optim": optimizer.state_dict(), "step": 1}, path)
    assert on_ranks(2, resume, path)[0] == step(model, optimizer)


def test_transformers_and_peft_load_an_export(tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import AutoModelForCausalLM

    def base(path=DATA / "hf-llama-tiny"):
        return AutoModelForCausalLM.from_pretrained(path)

    model = get_peft_model(base(), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    for source, name in [(DATA / "hf-llama-tiny", "a"), (tmp_path / "adapter", "b")]:
        convert(source, tmp_path / f"{name}1")
        convert(tmp_path / f"{name}1", tmp_path / name, "--to=safetensors", "--max-file-size=100")
    words = torch.tensor([[1, 2, 3]])
    loaded = PeftModel.from_pretrained(base(tmp_path / "a"), tmp_path / "b")
    assert torch.equal(loaded(words).logits, model(words).logits)


def test_integer_keys_survive_the_text_that_dcp_makes_of_them(path):
    def make(milestones, fill):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)
        return {"scheduler": scheduler, "banks": {0: torch.full([2], fill)}}

    dcp.save(make([3, 10], 1.0), checkpoint_id=path)
    state = make([5], 0.0)
    shardkeep.load(state, path)
    assert state["scheduler"].milestones == {3: 1, 10: 1}
    assert state["banks"][0].tolist() == [1, 1]


def test_a_stock_optimizer_may_lack_state_but_must_have_the_same_groups(tmp_path):
    def make(kind, order):
        model = make_trainer()[0]
        groups = [{"params": model[index].parameters(), "lr": 1 + index} for index in order]
        return {"model": model, "optim": kind(groups)}

    for kind in [torch.optim.SGD, torch.optim.Adam]:
        model, optimizer = make(kind, [0, 1]).values()
        model[0](torch.ones(5)).sum().backward()  # The other layer gets no state.
        optimizer.step()
        weights, moments = state_dict.get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optim": moments}, checkpoint_id=tmp_path / kind.__name__)
        state = make(kind, [0, 1])
        shardkeep.load(state, tmp_path / kind.__name__)
        assert flat(state["optim"].state_dict()) == flat(optimizer.state_dict())
    swapped = make(torch.optim.Adam, [1, 0])
    assert "group 0" in refusal("MISMATCH", shardkeep.load, swapped, tmp_path / "Adam")


def test_a_flattened_optimizer_is_named(path):
    model, optimizer = make_trainer()
    options = state_dict.StateDictOptions(flatten_optimizer_state_dict=True)
    moments = state_dict.get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save({"optim": moments}, checkpoint_id=path)
    assert "flatten" in refusal("UNSUPPORTED", shardkeep.load, {"optim": optimizer}, path)


def test_a_conversion_checks_the_part_of_a_storage_that_it_does_not_need(tmp_path):
    torch.save({"first_row": torch.ones(1000, 1000)[0]}, tmp_path / "a.pt")
    with (tmp_path / "a.pt").open("r+b") as file:
        file.seek(3_900_000)
        file.write(b"x")
    message = convert(tmp_path / "a.pt", tmp_path / "b", status=1).stderr
    assert all(word in message for word in ["a.pt", "CRC"])
    assert not (tmp_path / "b").exists()


def test_scales_and_their_settings_outlast_a_cast(tmp_path):
    source, out = tmp_path / "a", tmp_path / "b"
    source.mkdir()
    state = {"w": torch.ones(2).to(torch.float8_e4m3fn), "w_scale_inv": torch.ones(1)}
    torch.save(state | {"norm": torch.ones(1)}, source / "pytorch_model.bin")
    config = {"quantization_config": {"a": {}, "dtype": "float32"}, "dtype": "float32"}
    (source / "config.json").write_text(json.dumps(config))
    convert(source, out, "--dtype", "bf16")
    assert [entries(out)[name]["dtype"] for name in ["norm", "w_scale_inv"]] == ["BF16", "F32"]
    assert json.loads((out / "config.json").read_text()) == config | {"dtype": "bfloat16"}
