"""The planner of outputs, and its use by each command."""

import shutil
from pathlib import Path

import pytest

from msrnet_jax.errors import InputError
from msrnet_jax.files import Output, as_path, check_output_paths, reserve_outputs


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("real").mkdir()
    Path("link").symlink_to("real")


def make_sequence(path):
    return Output(Path(path), is_sequence=True)


@pytest.mark.parametrize(
    "outputs",
    [
        [Path("a.png"), Path("a.png")],
        [Path("a.png"), Path("A.PNG")],
        [Path("caf\u00e9.png"), Path("cafe\u0301.png")],
        [Path("real/a.png"), Path("link/a.png")],
        [Path("a.png"), Path("real/../a.png")],
        [Path("maps/a.png"), Path("maps")],
        [make_sequence("clip/000000.png"), Path("clip/000123.png")],
        [Path("clip/1000000.png"), make_sequence("clip/000000.png")],
        [make_sequence("clip/000000.png"), Path("clip/000002.png/a.png")],
    ],
)
def test_colliding_outputs_are_rejected(outputs):
    with pytest.raises(InputError, match="would both be written"):
        check_output_paths(outputs, overwrite=True)


def test_sequence_includes_only_numbered_files_with_its_suffix():
    for name in ("000003.png", "000004.txt", "12.png", "notes.png"):
        Path("real", name).touch()
    with reserve_outputs([make_sequence("real/000000.png"), Path("real/0001.png")], True) as existing_files:
        assert existing_files == [Path("real/000003.png")]


@pytest.mark.parametrize(
    ("output", "input_name"),
    [
        (Path("link/000007.png"), "real/000007.png"),
        (Path("real/000007.png"), "alias.png"),
        (make_sequence("link/000000.png"), "real/000007.png"),
        (Path("link/new/file"), "real"),
        (Path("link/unwritten"), "real/unwritten"),
    ],
)
def test_input_is_protected_despite_overwrite(output, input_name):
    Path("real/000007.png").touch()
    Path("alias.png").symlink_to("real/000007.png")
    with pytest.raises(InputError, match="is an input"):
        check_output_paths([output], overwrite=True, inputs=[Path(input_name)])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("real/a.json", None), ("link/a.json", None)),
        (("real/a.json", "real"), ("real/a.json", None)),
        (("real/a.png", "real"), ("link/b.png", "link")),
        (("real/x/a.png", "real"), ("real/x/a.png", "real/x")),
        (("real/x/a.png", "real/x"), ("real/x/a.png", "real")),
    ],
)
def test_second_writer_is_rejected_until_first_finishes(first, second):
    def reserve(file, directory):
        return reserve_outputs([Path(file)], True, directory=directory and Path(directory))

    with reserve(*first), pytest.raises(InputError, match="Another process is writing"), reserve(*second):
        pass
    with reserve(*second):
        pass
    assert list(Path("real").iterdir()) == []


def test_separate_files_in_one_directory_have_separate_writers():
    with reserve_outputs([Path("real/a.json")], False), reserve_outputs([Path("real/b.json")], False) as existing_files:
        assert existing_files == []


def test_temporary_files_of_killed_writer_are_removed():
    for name in (".12.a.png", ".12.000005.png", ".12.other.json"):
        Path("real", name).touch()
    with reserve_outputs([Path("real/a.png"), make_sequence("real/000000.png")], False, directory=Path("real")):
        pass
    assert list(Path("real").iterdir()) == [Path("real/.12.other.json")]


def test_home_directory_is_expanded(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert as_path("~/maps") == as_path(Path("~/maps")) == tmp_path / "maps"
    assert as_path("~$draft.png") == Path("~$draft.png")


@pytest.mark.parametrize(
    "command",
    [
        "convert run run/weights.safetensors",
        "convert run run/best.safetensors",
        "convert run run/checkpoints/4/a.safetensors",
        "convert copy.safetensors link/../copy.safetensors",
        "export --weights copy.safetensors --out link.onnx",
        "evaluate --weights copy.safetensors --data data --json copy.safetensors",
        "evaluate --weights run --data data --json run/run.json",
        "evaluate --weights run --data data --config config.py --json config.py",
        "evaluate --weights run --data data --save-pred data/masks",
        "score --pred data/images --masks data --json data/masks/scene_0000.png",
        "score --pred data/images --masks data/masks --json data/images/scene_0000.png",
        "data check data --sheet data/images/scene_0000.png",
        "doctor --data data --json data/masks/scene_0000.png",
        "doctor --config config.py --json config.py",
        "predict --weights copy.safetensors data/images --out maps --objects copy.safetensors --objects-format csv",
        "predict --weights copy.safetensors data/images --out data/images",
    ],
)
def test_command_never_replaces_its_input(command, run_failing_cli, weights, val_dataset):
    def read_files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    shutil.copytree(Path(__file__).parent / "stored/v2/run", "run")
    shutil.copytree(val_dataset, "data")
    for name in ("copy.safetensors", "run/weights.safetensors"):
        shutil.copy(weights, name)
    Path("config.py").write_text(
        "from msrnet_jax.config import get_preset\ndef get_config(): return get_preset('msrnet_pvt_v2_nano')\n"
    )
    Path("link.onnx").symlink_to("copy.safetensors")
    expected_files = read_files()
    assert "is an input" in run_failing_cli(*command.split(), "--overwrite")
    assert {path: x for path, x in read_files().items() if path.suffix != ".pyc"} == expected_files
