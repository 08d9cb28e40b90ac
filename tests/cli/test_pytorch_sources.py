"""Files that other versions of PyTorch and Megatron wrote, whole and damaged."""

import json
import pickle
import shutil
import zipfile

import pytest
from tools import DATA, convert, entries, inspect, read

FIXTURES = sorted(file.parent.name for file in DATA.glob("*/expected.safetensors"))


def source_in(folder):
    inner = [folder / name for name in ["ckpt", "checkpoint.pt", "pytorch_model.bin"]]
    return next((path for path in inner if path.exists()), folder)


@pytest.fixture
def copy(tmp_path):
    ignore = shutil.ignore_patterns("expected*")
    return lambda name: shutil.copytree(DATA / name, tmp_path / "source", ignore=ignore)


@pytest.mark.parametrize("name", FIXTURES)
def test_a_stock_checkpoint_converts_bit_exactly_to_every_format(name, tmp_path):
    source, expected = source_in(DATA / name), read(DATA / name / "expected.safetensors")
    assert "every checksum holds" in inspect("verify", source).stdout
    convert(source, tmp_path / "ours", "--ranks", 3, "--shard", "*=-1")
    convert(tmp_path / "ours", tmp_path / "dcp", "--to", "dcp", "--ranks", 2, "--shard", "*=0")
    for path in [source, tmp_path / "ours", tmp_path / "dcp"]:
        convert(path, tmp_path / "out.safetensors", "--overwrite")
        assert read(tmp_path / "out.safetensors") == expected
        assert inspect("diff", source, path).stdout == "identical\n"


def test_list_shows_the_sharding_and_the_values_of_dcp():
    shown = " ".join(inspect("list", DATA / "dcp-torch213-3rank-fsdp2").stdout.split())
    assert "3 x 1 pieces" in shown
    assert "optim.param_groups.0.betas = (0.9, 0.999)" in shown
    assert "dcp: " in shown
    found = entries(DATA / "dcp-torch213-3rank-fsdp2")["optim.state.0.weight.exp_avg"]
    assert found["path"] == ["optim", "state", "0.weight", "exp_avg"]


def test_tied_weights_stay_tied_in_formats_that_can(tmp_path):
    convert(DATA / "torchsave-torch213-tied/pytorch_model.bin", tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "dcp", "--to", "dcp")
    for name in ["ours", "dcp"]:
        assert sum("tied_to" in entry for entry in entries(tmp_path / name).values()) == 1


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def flip_in_storage(file):
    flip(file, -(-(file.read_bytes().index(b"/data/0") + 11) // 64) * 64)


def swap(file, old, new):
    assert old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new))


def lose_rank_1(folder):
    for file in folder.glob("__1*"):
        file.unlink()


THREADS, ZSTD = "dcp-torch213-2rank-threads", "dcp-torch213-2rank-zstd"
ALONE = "dcp-torch213-2rank-nocollectives"


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (THREADS, lambda f: flip_in_storage(f / "__0_0.distcp"), ["__0_0.distcp", "CRC"]),
        (THREADS, lambda f: flip(f / "__0_0.distcp", 100), ["data.pkl", "CRC"]),
        (THREADS, lambda f: (f / "__1_1.distcp").unlink(), ["__1_1.distcp", "missing"]),
        (THREADS, lambda f: (f / "__1_1.distcp").write_bytes(b"PK"), ["__1_1.distcp", "cut short"]),
        (THREADS, lambda f: (f / ".metadata").unlink(), [".metadata", "hidden"]),
        (THREADS, lambda f: (f / ".metadata").write_bytes(b"\x80\x04"), ["cut short"]),
        (THREADS, lambda f: (f / ".metadata").write_bytes(pickle.dumps([])), ["no DCP Metadata"]),
        (THREADS, lambda f: swap(f / ".metadata", b"__1_1", b"../_1"), ["outside"]),
        (ZSTD, lambda f: flip(f / "__0_0.distcp", 0), ["__0_0.distcp", "zstd"]),
        (ZSTD, lambda f: swap(f / ".metadata", b"zstd/1", b"rot3/1"), ["stream.rot3/1"]),
        (ALONE, lambda f: (f / "__1.metadata").unlink(), ["__1.metadata", "did not finish"]),
        (ALONE, lose_rank_1, ["gap"]),
        ("torchsave-torch213-tied", lambda f: flip_in_storage(f / "pytorch_model.bin"), ["CRC"]),
        (
            "torchsave-torch213-tied",
            lambda f: (f / "pytorch_model.bin").write_bytes(b"PK\x03\x04" + bytes(99)),
            ["pytorch_model.bin", "cut short"],
        ),
    ],
)
def test_damage_that_pytorch_would_load_or_trip_over_is_named(copy, out, name, change, words):
    source = copy(name)
    change(source)
    message = convert(source, out, status=1).stderr
    assert all(word in message for word in words), message
    assert not out.exists()
    inspect("verify", source, status=1)


def test_an_archive_that_was_zipped_again_with_deflate_is_read(tmp_path):
    folder = DATA / "torchsave-torch28-nested"
    with (
        zipfile.ZipFile(folder / "checkpoint.pt") as old,
        zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        new.comment = b"zipped again"
        for name in old.namelist():
            new.writestr(name, old.read(name))
    convert(tmp_path / "a.pt", tmp_path / "out.safetensors")
    assert read(tmp_path / "out.safetensors") == read(folder / "expected.safetensors")


def zip_with(name):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(name, "")

    return write


def folder_with(name):
    def write(path):
        (path / name).parent.mkdir(parents=True)
        (path / name).touch()

    return write


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: path.write_bytes(b"GGUF\3\0\0\0"), "GGUF"),
        (lambda path: path.write_bytes(pickle.dumps({})), "a pickle that torch.save did not"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda path: path.touch(), "is empty"),
        (zip_with("a.npy"), "NumPy archive"),
        (zip_with("model/constants.pkl"), "TorchScript"),
        (folder_with("_CHECKPOINT_METADATA"), "Orbax"),
        (folder_with("consolidated.01.pth"), "Meta's format"),
        (folder_with("flax_model.msgpack"), "Flax"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, out, write, words):
    write(tmp_path / "model")
    assert words in convert(tmp_path / "model", out, status=1).stderr


def archive_of(path, body):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", body)
    return path


def test_a_pickle_that_would_run_a_command_runs_nothing(tmp_path, out):
    class Attack:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    source = archive_of(tmp_path / "a.pt", pickle.dumps({"args": Attack()}))
    assert ".open(" in inspect("list", source).stdout
    assert "PyTorch will run" in convert(source, out, "--to", "dcp").stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_protocol_gives_the_same_values(tmp_path, protocol):
    value = [b"", b"\xff", {1}, frozenset(), bytearray(b"a"), -(2**70), 2**40, -1, "é", 1e300]
    source = archive_of(tmp_path / "a.pt", pickle.dumps({"v": value}, protocol))
    assert entries(source)["v"]["text"] == (
        "[b'', b'\\xff', set(1), frozenset(), bytearray(b'\\x61'), -0x400000000000000000, "
        "1099511627776, -1, 'é', 1e+300]"
    )


def test_a_pickle_that_stands_for_an_endless_tree_is_refused(tmp_path, out):
    wide, deep = [], []
    for _ in range(60):
        wide = [wide, wide]
    for _ in range(200):
        deep = [deep]
    for value, words in [(wide, "too often"), (deep, "levels of nesting")]:
        source = archive_of(tmp_path / "a.pt", pickle.dumps({"v": value}))
        assert words in convert(source, out, status=1).stderr


def test_shards_of_torch_save_follow_their_index(copy, tmp_path):
    source = copy("torchsave-torch213-tied")
    (source / "pytorch_model.bin").rename(source / "pytorch_model-00001-of-00001.bin")
    (source / "training_args.bin").touch()
    expected = read(DATA / "torchsave-torch213-tied/expected.safetensors")
    index = {"weight_map": dict.fromkeys(expected, "pytorch_model-00001-of-00001.bin")}
    text = json.dumps(index, indent=1).replace("\n", "\r\n")
    (source / "pytorch_model.bin.index.json").write_text(text, "utf-8-sig")
    convert(source, tmp_path / "out.safetensors")
    assert read(tmp_path / "out.safetensors") == expected
