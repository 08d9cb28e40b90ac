"""ckpt-convert --average, against NumPy and PyTorch."""

import resource
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tools import BIN, DATA, convert, entries, inspect, mpirun, snapshot


def save_each(folder, *states):
    paths = [folder / f"{number}.safetensors" for number in range(len(states))]
    for state, path in zip(states, paths, strict=True):
        save_file(state, path)
    return paths


def tensors_in(path):
    whole = path.with_name(f"{path.name}-whole.safetensors")
    convert(path, whole, "--overwrite")
    return load_file(whole)


def mean_of(tensors):
    return sum(tensor.double() for tensor in tensors) / len(tensors)


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        bits = [side.reshape(-1).view(torch.uint8) for side in [found[name], tensor]]
        assert torch.equal(*bits), name


def average(paths, out, *options, **expected):
    return convert(paths[0], out, "--average", *paths[1:], *options, **expected)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Four checkpoints, each in another format and layout, and their mean."""
    folder = tmp_path_factory.mktemp("mixed")
    shapes = {"net.big": (700, 901), "net.cube": (3, 5, 7), "net.one": (), "net.none": (0, 4)}
    random = torch.Generator().manual_seed(0)
    states = [
        {name: torch.randn(shape, generator=random) for name, shape in shapes.items()}
        for _ in range(4)
    ]
    files = save_each(folder, *states)
    convert(files[0], folder / "ours", "--ranks", 3, "--shard", "*=-1", "--compress")
    convert(files[1], folder / "dcp", "--to", "dcp", "--ranks", 2, "--shard", "*=0")
    nested = {name.removeprefix("net."): tensor for name, tensor in states[2].items()}
    torch.save({"net": nested | {"big": nested["big"].T.contiguous().T}}, folder / "nested.pt")
    mean = {name: mean_of([state[name] for state in states]).float() for name in shapes}
    return [folder / "ours", folder / "dcp", folder / "nested.pt", files[3]], mean


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--ranks", 5, "--shard", "*=0", "--compress", "--memory", "8MiB"],
        ["--to", "dcp", "--ranks", 2, "--shard", "*=-1"],
        ["--to", "safetensors", "--max-file-size", "1KB"],
        ["--to", "safetensors", "--ranks", 2, "--shard", "*=0"],
    ],
)
def test_any_formats_and_layouts_average_into_any(mixed, out, options):
    paths, mean = mixed
    assert "averaging 4 tensors over 4 checkpoints" in average(paths, out, *options).stderr
    assert_same(tensors_in(out), mean)


def test_several_processes_write_the_same_mean(mixed, out, monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # Open MPI itself leaks.
    paths, mean = mixed
    cut = ["--ranks", 3, "--shard", "*=0"]
    mpirun(2, BIN / "ckpt-convert", paths[0], out, "--average", *paths[1:], *cut)
    assert_same(tensors_in(out), mean)


def test_the_mean_is_rounded_once_to_the_dtype_of_the_source_or_the_one_asked_for(tmp_path, out):
    numbers = np.random.default_rng(0).normal(size=(3, 300_000))
    terms = [numbers[0].astype("f2"), numbers[1].astype("f4"), numbers[2]]
    paths = save_each(tmp_path, *[{"w": torch.from_numpy(term)} for term in terms])
    mean = (terms[0].astype("f8") + terms[1] + terms[2]) / 3
    assert (mean.astype("f4").astype("f2") != mean.astype("f2")).any()
    for dtype, options in [("f2", []), ("f4", ["--dtype", "f32"]), ("f8", ["--dtype", "f64"])]:
        done = average(paths, out, "--overwrite", "--memory", "8MiB", *options)
        assert "dtype differs" in done.stderr
        assert_same(tensors_in(out), {"w": torch.from_numpy(mean.astype(dtype))})


def test_extreme_numbers_that_all_have_stay_as_they_are(tmp_path, out):
    state = {}
    for dtype in [torch.float16, torch.bfloat16, torch.float32, torch.float64]:
        info = torch.finfo(dtype)
        numbers = [info.max, info.min, info.tiny * info.eps, -0.0, -torch.inf]
        state[str(dtype)] = torch.tensor(numbers, dtype=dtype)
    average(save_each(tmp_path, state, state, state), out)
    assert_same(tensors_in(out), state)


def test_a_mean_that_is_too_large_for_the_dtype_is_an_error(tmp_path, out):
    paths = save_each(tmp_path, {"w": torch.ones(2).half()}, {"w": torch.full([2], 1e6)})
    assert "'w': a number in it is too large for F16" in average(paths, out, status=1).stderr
    assert not out.exists()


def test_complex_numbers_have_a_mean(tmp_path, out):
    terms = [torch.tensor([1 + 2j, 3e38j]), torch.tensor([2 - 4j, 3e38j])]
    average(save_each(tmp_path, *[{"w": term} for term in terms]), out)
    assert_same(tensors_in(out), {"w": torch.tensor([1.5 - 1j, 3e38j])})


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"a": torch.ones(2)}, "'b' is in '{0}', but not in '{2}'"),
        ({name: torch.ones(2) for name in "abc"}, "'c' is in '{2}', but not in '{0}'"),
        (
            {"a": torch.ones(2), "b": torch.ones(1, 2)},
            "'b' is F32 [2] in '{0}', but F32 [1, 2] in '{2}'",
        ),
        (
            {"a": torch.ones(2), "b": torch.ones(2).int()},
            "'b' is F32 [2] in '{0}', but I32 [2] in '{2}'",
        ),
    ],
)
def test_a_tensor_that_does_not_match_is_named_and_can_be_left_out(tmp_path, out, other, words):
    state = {"a": torch.full([2], 4.0), "b": torch.ones(2)}
    paths = save_each(tmp_path, state, state, other)
    assert words.format(*paths) in average(paths, out, status=1).stderr
    assert not out.exists()
    average(paths, out, "--exclude", words[1], "--rename", "a=z")
    assert tensors_in(out)["z"].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("dtype", "shape", "beside"),
    [
        (torch.float8_e4m3fn, [8], "layer.bias"),
        (torch.int32, [4, 2], "layer.bias"),
        (torch.bool, [8], "layer.bias"),
        (torch.int8, [8], "layer.weight_scale"),
        (torch.bfloat16, [8, 1], "layer.weight.absmax"),
    ],
)
def test_quantized_weights_and_masks_must_be_equal(tmp_path, out, dtype, shape, beside):
    ones, zeros = torch.ones(shape).to(dtype), torch.zeros(shape).to(dtype)
    states = [
        {"layer.weight": codes, beside: torch.ones(2), "head": torch.full([2], float(number))}
        for number, codes in enumerate([ones, ones, zeros])
    ]
    paths = save_each(tmp_path, *states)
    said = average(paths, out, status=1).stderr
    assert f"'layer.weight' differs between '{paths[0]}' and '{paths[2]}'" in said
    assert not out.exists()
    average(paths[:2], out)
    assert_same(tensors_in(out), states[0] | {"head": torch.full([2], 0.5)})


def test_weights_inside_a_value_are_not_passed_off_as_averaged(tmp_path, out):
    paths = [tmp_path / f"{number}.pt" for number in range(3)]
    for path, number in zip(paths, [1.0, 1.0, 2.0], strict=True):
        torch.save({"w": torch.ones(2), "table": np.full(4, number)}, path)
    assert "'table' is a value with arrays of floats" in average(paths, out, status=1).stderr
    average(paths[:2], out)
    assert inspect("diff", paths[0], out).stdout == "identical\n"


def test_tensors_stay_tied_only_if_they_are_tied_in_all(tmp_path, out):
    paths = [tmp_path / f"{number}.pt" for number in range(3)]
    for path, number in zip(paths[:2], [1.0, 2.0], strict=True):
        torch.save(dict.fromkeys("ab", torch.full([2], number)), path)
    torch.save({"a": torch.full([2], 3.0), "b": torch.full([2], 6.0)}, paths[2])
    for count, tie, means in [(2, "a", [1.5, 1.5]), (3, None, [2, 3])]:
        average(paths[:count], out, "--overwrite")
        assert entries(out)["b"].get("tied_to") == tie
        assert [tensors_in(out)[name][0] for name in "ab"] == means


def test_a_map_and_a_cast_apply_to_the_unrounded_mean(llama, tmp_path, out):
    convert(llama, tmp_path / "first", "--dtype", "bf16")
    first = tensors_in(tmp_path / "first")
    second = {name: torch.randn_like(tensor) for name, tensor in first.items()}
    mean = {name: mean_of([first[name], second[name]]).float() for name in first}
    other, wanted = save_each(tmp_path, second, mean)
    to_megatron = ["--map", "hf-to-megatron", "--config", llama / "config.json"]
    average([tmp_path / "first", other], out, *to_megatron, "--dtype", "f32", "--tp", 2)
    convert(wanted, tmp_path / "mapped", *to_megatron)
    assert_same(tensors_in(out), tensors_in(tmp_path / "mapped"))


def test_a_checkpoint_cannot_count_twice_or_be_the_destination(llama, tmp_path, out):
    step, link = tmp_path / "run/step-1", tmp_path / "link"
    convert(llama, step)
    link.symlink_to(llama)
    before = snapshot(tmp_path)
    for paths in [[step, step], [llama, step, step.parent], [llama, step, link]]:
        assert "are the same checkpoint" in average(paths, out, status=1).stderr
    for other in [step, step.parent]:
        assert "never changed" in average([llama, other], step, "--overwrite", status=1).stderr
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["ours", "dcp", "nested.pt"])
def test_damage_in_any_of_them_is_found(mixed, tmp_path, out, name):
    folder = shutil.copytree(mixed[0][0].parent, tmp_path / "copy")
    files = [folder / name] if name.endswith(".pt") else (folder / name).iterdir()
    file = max(files, key=lambda file: file.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    paths = [folder / path.name for path in reversed(mixed[0])]
    assert file.name in average(paths, out, status=1).stderr
    assert not out.exists()


def test_a_sharded_checkpoint_of_pytorch_averages_with_its_own_export(out):
    source = DATA / "dcp-torch213-3rank-fsdp2"
    average([source, source / "expected.safetensors"], out, "--include", "model.*")
    wanted = load_file(source / "expected.safetensors")
    assert_same(tensors_in(out), {k: v for k, v in wanted.items() if k.startswith("model.")})


def test_the_checkpoints_may_have_more_files_than_the_soft_limit(tmp_path, out):
    [source] = save_each(tmp_path, {"w": torch.ones(40)})
    paths = [tmp_path / f"cut-{number}" for number in range(4)]
    convert(source, paths[0], "--ranks", 40, "--shard", "*=0")
    for path in paths[1:]:
        convert(paths[0], path)
    limits = (100, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    average(paths, out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    assert inspect("diff", source, out).stdout == "identical\n"
