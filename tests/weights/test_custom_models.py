"""A block added to a trained model: partial initialization, loading, PyTorch conversion and the model card."""

import json
import logging
import re
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from msgspec.structs import replace

import msrnet_jax
from helpers import ROOT
from msrnet_jax import InputError
from msrnet_jax.config import resolve_config
from msrnet_jax.config.build import get_trainable_model
from msrnet_jax.config.serialization import serialize_config
from msrnet_jax.models import ScoutConfig
from msrnet_jax.pytorch import load_module
from msrnet_jax.pytorch.compare import Comparison
from msrnet_jax.pytorch.reference_model import ReferenceModel
from msrnet_jax.runs.directory import RunDirectory
from msrnet_jax.runs.migrations import migrate_config
from msrnet_jax.testing import make_random_weights
from msrnet_jax.training.initialization import make_initial_weights, resolve_run_config
from msrnet_jax.weights.convert import save_model
from msrnet_jax.weights.load import load_trained_model, read_partial_weights, resolve_trained_config
from msrnet_jax.weights.model_card import render_model_card
from msrnet_jax.weights.sharing import write_hub_directory
from msrnet_jax.weights.stored import TrainedModel, write_model

EXAMPLE_FILE = ROOT / "configs/own_block.py"
NON_COMMERCIAL_LICENSE = "cc-by-nc-sa-4.0"
BASE_OVERRIDES = {
    **{"image_size": 56, "zoom_scale": 1.5, "model.width": 16, "model.calibration": (1.5, -1.0)},
    **{"train.lora_rank": 2, "license": NON_COMMERCIAL_LICENSE, "base_model": "owner/base"},
}
BLOCK_NAMES = {f"block.{layer}.{leaf}" for layer in ("downsample", "project") for leaf in ("kernel", "bias")}


def write_random_model(file, config):
    config = config.pin_shapes()
    write_model(file, TrainedModel(config, make_random_weights(get_trainable_model(config))))
    return file


@pytest.fixture(scope="module")
def base_file(tmp_path_factory):
    config = resolve_config("scout_dinov2_nano", BASE_OVERRIDES)
    return write_random_model(tmp_path_factory.mktemp("base") / "base.safetensors", config)


@pytest.fixture(scope="module")
def block_config(base_file):
    return resolve_config(f"{EXAMPLE_FILE}:{base_file}")


@pytest.fixture(scope="module")
def block_file(tmp_path_factory, block_config):
    return write_random_model(tmp_path_factory.mktemp("block") / "block.safetensors", block_config)


def test_mismatch_error_names_init_partial(block_config):
    with pytest.raises(InputError, match=r"(?s)4 missing.*block\.downsample.*--init-partial"):
        make_initial_weights(block_config)


def test_init_partial_requires_init(tmp_path):
    with pytest.raises(InputError, match="--init-partial requires --init"):
        resolve_run_config("scout_dinov2_nano", {"init_partial": True}, RunDirectory(tmp_path))


def test_init_partial_rejects_weights_without_matching_tensor(weights):
    config = resolve_config(ROOT / "tests/support/third_family.py", {"init": str(weights), "init_partial": True})
    with pytest.raises(InputError, match="No tensor of"):
        make_initial_weights(config)


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_partial_weights_omit_new_and_reshaped_tensors(suffix, base_file, block_config, tmp_path):
    file = tmp_path / f"base{suffix}"
    save_model(file, load_trained_model(base_file))
    loaded, mismatch = read_partial_weights(file, resolve_config(block_config, {"model.width": 24}))
    assert len(mismatch.missing) == len(BLOCK_NAMES)
    assert any(line.startswith("narrow.conv.") for line in mismatch.wrong_shape)
    assert {name for name in loaded if not name.startswith("backbone.")} == {"side.bias", "classify.bias"}
    assert any(name.endswith("lora_a") for name in loaded) == (suffix == ".safetensors")


def test_init_partial_lists_unused_tensors(base_file, block_file, caplog):
    config = replace(resolve_trained_config(base_file), init=str(block_file), init_partial=True)
    with caplog.at_level(logging.INFO, "msrnet_jax"):
        assert BLOCK_NAMES.isdisjoint(make_initial_weights(config))
    assert "4 are unused:\n  block.downsample: bias, kernel\n  block.project: bias, kernel" in caplog.text


def test_init_partial_rejects_new_tensors_that_are_frozen(base_file, tmp_path):
    config, weights = load_trained_model(base_file)
    missing_name = next(name for name in weights if name.startswith("backbone.") and name.endswith(".scale"))
    file = tmp_path / "incomplete.safetensors"
    write_model(file, TrainedModel(config, {name: x for name, x in weights.items() if name != missing_name}))
    config = replace(config, init=str(file), init_partial=True)
    with pytest.raises(InputError, match=rf"because they are frozen:\n  {missing_name.removesuffix('.scale')}: scale"):
        make_initial_weights(config)
    unfrozen = {"train.lora_rank": None, "train.freeze": "never", "train.frozen_layers": 0}
    assert missing_name in make_initial_weights(resolve_config(config, unfrozen))


def test_init_partial_reads_checkpoint_of_unfinished_run():
    config = resolve_config(ROOT / "tests/support/third_family.py", {"model.depth": 3})
    loaded, mismatch = read_partial_weights(ROOT / "tests/stored/v2/run", config)
    assert "head.kernel" in loaded
    assert mismatch == (["layers.2.bias", "layers.2.kernel"], [], [])


def test_exported_file_is_rejected_as_initial_weights(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"graph")
    with pytest.raises(InputError, match="exported graph"):
        resolve_run_config(None, {"init": str(tmp_path / "model.onnx")}, RunDirectory(tmp_path))


def test_stored_overrides_are_not_retyped(block_config, block_file):
    other_config = resolve_config(block_config, {"model.width": 64, "model.same_padding": True, "image_size": 28})
    config = resolve_trained_config(block_file, other_config)
    assert (config.model, config.image_size) == (block_config.model, 56)
    assert resolve_trained_config(block_file, other_config, {"model.same_padding": True}).model.same_padding


def test_config_with_another_class_is_rejected(base_file, block_file, block_config):
    for file, config in ((base_file, block_config), (block_file, "scout_dinov2_nano")):
        with pytest.raises(InputError, match=r"(?s)different model.*model\.architecture was"):
            resolve_trained_config(file, config)


def test_pth_round_trip_keeps_config(base_file, run_cli, tmp_path):
    assert run_cli("convert", base_file, tmp_path / "base.pth").code == 0
    assert run_cli("convert", tmp_path / "base.pth", tmp_path / "restored.safetensors").code == 0
    expected = resolve_trained_config(base_file)
    assert resolve_trained_config(tmp_path / "restored.safetensors") == expected
    assert resolve_trained_config(tmp_path / "base.pth", "scout_dinov2_nano") == expected


def test_custom_pth_loads_strictly_and_converts_back(block_file, block_config, base_file, run_cli, tmp_path):
    model = load_trained_model(block_file, block_config)
    save_model(tmp_path / "block.pth", model)
    network = ReferenceModel(*model).network
    network.load_state_dict(torch.load(tmp_path / "block.pth"), strict=True)
    torch.save(network.state_dict(), tmp_path / "trained.pth")
    arguments = [tmp_path / "trained.pth", tmp_path / "restored.safetensors", f"--config={EXAMPLE_FILE}:{base_file}"]
    assert run_cli("convert", *arguments).code == 0
    restored = load_trained_model(tmp_path / "restored.safetensors", block_config).weights
    assert all(np.array_equal(restored[name], model.weights[name]) for name in BLOCK_NAMES)


def test_missing_key_rule_is_reported(block_file, block_config, monkeypatch):
    monkeypatch.setattr(type(block_config.model), "pytorch_rules", ())
    with pytest.raises(InputError, match=r"(?s)pytorch_rules.*missing.*block\.downsample.*unexpected.*block\.body"):
        load_module(block_file, block_config)


def test_subclass_without_pytorch_module_is_rejected(base_file):
    class PlainConfig(ScoutConfig, frozen=True):
        pass

    config, weights = load_trained_model(base_file)
    with pytest.raises(InputError, match=r"PlainConfig has no PyTorch module.*build_pytorch"):
        ReferenceModel(replace(config, model=PlainConfig(backbone="dinov2_nano", width=16)), weights)


def test_license_and_base_model_are_inherited(base_file, tmp_path, caplog):
    directory = RunDirectory(tmp_path)
    config = resolve_run_config("scout_dinov2_nano", {"init": str(base_file)}, directory)
    assert (config.license, config.base_model) == (NON_COMMERCIAL_LICENSE, "owner/base")
    assert resolve_run_config(None, {"init": str(base_file), "license": "mit"}, directory).license == "mit"
    assert "whose terms still apply" in caplog.text


@pytest.mark.parametrize("name", ["camo_small", "camo_base"])
def test_packaged_license_reaches_card_of_fine_tuned_model(name, tmp_path):
    config = resolve_run_config(None, {"init": name}, RunDirectory(tmp_path))
    card = huggingface_hub.ModelCard(render_model_card(TrainedModel(config, {}), "moths", None))
    assert (card.data.license, card.data.base_model) == (NON_COMMERCIAL_LICENSE, "facebook/dinov2-base")
    assert "not for commercial use" in card.text


@pytest.mark.parametrize(("init", "expected"), [("camo_small", NON_COMMERCIAL_LICENSE), (None, None)])
def test_config_stored_without_license_gets_that_of_its_init(init, expected):
    fields = serialize_config(resolve_config("scout_dinov2_nano", {"init": init}))
    del fields["license"]
    assert migrate_config(fields)["license"] == expected


def test_card_escapes_names():
    name = "<img src=x> [a](b)\n# {{ 7 * 7 }} `c`"
    config = resolve_config("scout_dinov2_nano", {"name": name, "init": name})
    text = render_model_card(TrainedModel(config, {}), name, None)
    assert text.count(r"\<img src\=x\> \[a\]\(b\) \# \{\{ 7 \* 7 \}\} \`c\`") == 3


def test_saved_directory_includes_config_file_and_its_imports(base_file, tmp_path, monkeypatch):
    shutil.copy(EXAMPLE_FILE, tmp_path / "shared_block.py")
    (tmp_path / "private.py").write_text("")
    (tmp_path / "it's.py").write_text("from shared_block import get_config\n")
    config = resolve_config(f"{tmp_path}/it's.py:{base_file}")
    model = load_trained_model(write_random_model(tmp_path / "block.safetensors", config), config)
    directory = tmp_path / "saved"
    write_hub_directory(directory, model)
    assert sorted(file.name for file in (directory / "code").iterdir()) == ["it's.py", "shared_block.py"]
    (directory / "code/shared_block.py").write_text("edited")
    with pytest.raises(InputError, match=r"shared_block\.py"):
        write_hub_directory(directory, model)
    write_hub_directory(directory, model, overwrite=True)

    example = re.search(r"(?s)```python\n(.*)\nprobabilities", (directory / "README.md").read_text())[1]
    monkeypatch.chdir(directory)
    namespace = {}
    exec(example, namespace)
    assert namespace["model"].config.model == config.model


@pytest.mark.slow
def test_module_matches_first_pass_of_predict(base_file):
    image = np.random.default_rng(0).integers(0, 256, (56, 56, 3), np.uint8)
    expected = msrnet_jax.load(base_file, overrides={"zoom": False}, precision="float32").predict(image)
    module = load_module(base_file)
    logits = module(torch.tensor(image).movedim(-1, 0)[None] / 255)
    np.testing.assert_allclose(logits.sigmoid()[0, 0].detach(), expected, atol=1e-5)
    with pytest.raises(InputError, match="floating-point tensor"):
        module(torch.tensor(image)[None])


@pytest.mark.sweep
def test_partial_run_keeps_loaded_weights_and_resumes(base_file, train_dataset, run_cli, tmp_path):
    command = ["train", f"--config={EXAMPLE_FILE}:{base_file}", "--init-partial", "--data", train_dataset]
    command += ["--workdir", tmp_path, "--config.train.steps=1", "--config.train.lr=0"]
    assert "4 are new" in run_cli(*command).err
    actual = load_trained_model(tmp_path, f"{EXAMPLE_FILE}:{base_file}").weights
    assert np.array_equal(actual["classify.kernel"], load_trained_model(base_file).weights["classify.kernel"])
    assert json.loads((tmp_path / "run.json").read_text())["config"]["license"] == NON_COMMERCIAL_LICENSE
    assert "is finished" in run_cli(*command).err


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("has_bug", "last_line"),
    [
        (False, "JAX and PyTorch agree."),
        (True, "FAILED: the first stage that exceeds its tolerance is module block.downsample."),
    ],
)
def test_compare_locates_planted_bug(has_bug, last_line, base_file, block_file, run_cli):
    arguments = [f"--config={EXAMPLE_FILE}:{base_file}", f"--config.model.same_padding={has_bug}"]
    result = run_cli("compare", "--weights", block_file, *arguments)
    print(result.out)
    assert (result.code, result.out.splitlines()[-1]) == (has_bug, last_line)


@pytest.mark.sweep
def test_compare_finds_bug_in_branch_that_ends_in_zeros(base_file, block_file, monkeypatch):
    config, weights = load_trained_model(block_file, f"{EXAMPLE_FILE}:{base_file}")
    weights |= {name: np.zeros_like(weights[name]) for name in BLOCK_NAMES if ".project." in name}
    comparison = Comparison(TrainedModel(config, weights), None, None, {}, 56, False)
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda self, x: torch.relu(x) if self.inplace else torch.tanh(x))
    failed_names = [row.name for row in comparison.compare_submodules() if not row.passed]
    assert failed_names == ["module block"]


@pytest.mark.sweep
def test_custom_model_exports_to_onnx(base_file, block_file, run_cli, tmp_path):
    source = f"{EXAMPLE_FILE}:{base_file}"
    options = [f"--config={source}", "--config.zoom=False", "--out", tmp_path / "block.onnx"]
    assert run_cli("export", "--weights", block_file, *options).code == 0
    image = np.random.default_rng(0).integers(0, 256, (56, 56, 3), np.uint8)
    expected = msrnet_jax.load(block_file, source, overrides={"zoom": False}, precision="float32").predict(image)
    np.testing.assert_allclose(msrnet_jax.load(tmp_path / "block.onnx").predict(image), expected, atol=1 / 255)
