"""Import of PyTorch checkpoints in the formats and key layouts that are in common use."""

import json
import os

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from timm.models import swin_transformer, vision_transformer

from msrnet_jax import InputError
from msrnet_jax.config import resolve_config
from msrnet_jax.config.build import get_abstract_backbone, get_abstract_model, get_model_layout
from msrnet_jax.training.initialization import make_initial_weights
from msrnet_jax.weights.from_pytorch import import_backbone
from msrnet_jax.weights.load import load_trained_model
from msrnet_jax.weights.tensor_files import read_tensors
from reference import get_reference_path, make_seeded_tensors

PRESET = "msrnet_pvt_v2_nano"


def get_backbone_shapes(name):
    return get_abstract_backbone(name).shapes


def get_backbone_layouts(name):
    return get_abstract_backbone(name).module.pytorch_layouts()


def as_torch(tensors):
    return {key: torch.tensor(value).contiguous() for key, value in tensors.items()}


def assert_tensors_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert np.array_equal(actual[name], expected[name]), name


@pytest.fixture(scope="module")
def checkpoint():
    model = resolve_config(PRESET).model
    return as_torch(make_seeded_tensors(get_model_layout(model), get_abstract_model(model).shapes))


@pytest.fixture
def save_pth(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "in.pth")
        return tmp_path / "in.pth"

    return save


@pytest.fixture
def output_file(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.fixture
def backbone_file(tmp_path):
    tensors = make_seeded_tensors(get_backbone_layouts("pvt_v2_nano")[1], get_backbone_shapes("pvt_v2_nano"))
    safetensors.torch.save_file(as_torch(tensors), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    ("prefix", "nesting_key"),
    [("", None), ("module.", "state_dict"), ("_orig_mod.", "model"), ("module._orig_mod.", None)],
)
def test_nested_and_prefixed_checkpoints_convert(run_cli, checkpoint, save_pth, output_file, prefix, nesting_key):
    state_dict = {prefix + key: value for key, value in checkpoint.items()}
    file = save_pth({nesting_key: state_dict, "epoch": 3} if nesting_key else state_dict)
    assert run_cli("convert", file, output_file, "--config", PRESET, "--config.image_size=96").code == 0
    config, weights = load_trained_model(output_file)
    assert config == resolve_config(PRESET, {"image_size": 96})
    assert_tensors_equal(get_model_layout(config.model).to_pytorch(weights), checkpoint)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_loads_equally_from_safetensors_and_pth(checkpoint, save_pth, tmp_path, dtype):
    state_dict = {key: value.to(dtype) for key, value in checkpoint.items()}
    safetensors.torch.save_file(state_dict, tmp_path / "in.safetensors")
    assert_tensors_equal(
        load_trained_model(tmp_path / "in.safetensors", PRESET).weights,
        load_trained_model(save_pth(state_dict), PRESET).weights,
    )


def add_prefix(prefix, state_dict):
    return {prefix + key: value for key, value in state_dict.items()}


@pytest.mark.parametrize(
    ("prefix", "other_key"),
    [
        ("model.", "criterion.pos_weight"),
        ("model._orig_mod.", "metrics.total"),
        ("segmenter.module.", "mean"),
        ("module.", "n_averaged"),
        ("", "loss_fn.weight"),
    ],
)
def test_keys_beside_model_are_ignored_and_named(checkpoint, save_pth, caplog, prefix, other_key):
    file = save_pth({"state_dict": add_prefix(prefix, checkpoint) | {other_key: torch.ones(1)}})
    config, weights = load_trained_model(file, PRESET)
    assert_tensors_equal(get_model_layout(config.model).to_pytorch(weights), checkpoint)
    assert other_key in caplog.text


def test_wrapper_segments_inside_keys_are_removed(checkpoint, save_pth):
    segments = {"encoder.": "encoder._orig_mod.", "tra_4.": "tra_4.module."}
    wrapped = checkpoint
    for old, new in segments.items():
        wrapped = {key.replace(old, new): value for key, value in wrapped.items()}
    config, weights = load_trained_model(save_pth(wrapped), PRESET)
    assert_tensors_equal(get_model_layout(config.model).to_pytorch(weights), checkpoint)


def test_wrapped_checkpoint_still_requires_every_tensor(checkpoint, save_pth):
    wrapped = add_prefix("model.", checkpoint) | {"criterion.pos_weight": torch.ones(1)}
    del wrapped["model.tra_4.conv.weight"]
    with pytest.raises(InputError, match=r"1 missing:\n  tra_4\.conv\.weight$"):
        load_trained_model(save_pth(wrapped), PRESET)


def test_one_of_several_copies_is_selected_only_by_its_name(checkpoint, save_pth):
    average = add_prefix("average.", {key: 2 * value for key, value in checkpoint.items()})
    config, weights = load_trained_model(save_pth(average | add_prefix("model.", checkpoint)), PRESET)
    assert_tensors_equal(get_model_layout(config.model).to_pytorch(weights), checkpoint)
    with pytest.raises(InputError, match=r"(?s)several copies.*average\..*student\."):
        load_trained_model(save_pth(average | add_prefix("student.", checkpoint)), PRESET)


def test_wrapped_backbone_converts_but_full_model_is_not_a_backbone(
    run_cli, backbone_file, checkpoint, save_pth, output_file
):
    tensors = safetensors.torch.load_file(backbone_file)
    file = save_pth(add_prefix("model.", tensors) | {"criterion.pos_weight": torch.ones(1)})
    assert "criterion.pos_weight" in run_cli("convert", file, output_file).err
    assert_tensors_equal(
        get_backbone_layouts("pvt_v2_nano")[1].to_pytorch(safetensors.numpy.load_file(output_file)), tensors
    )
    with pytest.raises(InputError, match="--init"):
        import_backbone(read_tensors(save_pth(checkpoint)), "pvt", get_abstract_backbone("pvt_v2_nano").module, "file")


@pytest.mark.parametrize("name", ["dinov2_nano", "dinov2_small_registers"])
def test_original_dinov2_layout_matches_timm_checkpoint_filter(name, caplog):
    backbone = get_abstract_backbone(name)
    timm_layout = get_backbone_layouts(name)[0]
    placeholders = {key: np.broadcast_to(np.float32(0), shape) for key, shape in backbone.shapes.items()}
    original = timm_layout.to_pytorch(placeholders) | {"mask_token": np.ones((1, 8), np.float32)}
    _, position_count, width = original["pos_embed"].shape
    if "reg_token" in original:
        original["register_tokens"] = original.pop("reg_token") + 1
        position_count += 1
    original["pos_embed"] = np.random.default_rng(0).random((1, position_count, width), np.float32)
    token_tensors = as_torch({key: value for key, value in original.items() if "." not in key})
    expected = vision_transformer._convert_dinov2(token_tensors, None)
    actual = timm_layout.to_pytorch(import_backbone(original, name, backbone.module, "file"))
    assert_tensors_equal({key: value for key, value in actual.items() if "." not in key}, expected)
    assert "mask_token" in caplog.text


def test_torchvision_resnet_is_detected(run_cli, save_pth, output_file):
    file = save_pth(torchvision.models.resnet50().state_dict())
    assert "the backbone resnet50" in run_cli("convert", file, output_file).out


def test_original_swin_layout_matches_timm_checkpoint_filter():
    shapes = get_backbone_shapes("swin_tiny")
    layouts = {layout.name: layout for layout in get_backbone_layouts("swin_tiny")}
    original = make_seeded_tensors(layouts["original"], shapes)
    timm_state = swin_transformer.checkpoint_filter_fn(
        as_torch(original), timm.create_model("swin_tiny_patch4_window7_224")
    )
    expected = layouts["timm"].from_pytorch(shapes, {key: value.numpy() for key, value in timm_state.items()})
    actual = import_backbone(original, "swin_tiny", get_abstract_backbone("swin_tiny").module, "file")
    assert_tensors_equal(actual, expected)


def test_all_pvt_layouts_convert_to_same_weights(run_cli, save_pth, output_file, tmp_path):
    """The `transformers` model is filled in key order, so that the test does not depend on the rename rules."""
    timm_state = timm.create_model("pvt_v2_b0").state_dict()
    for tensor in timm_state.values():
        tensor.normal_()
    hub_model = transformers.PvtV2ForImageClassification(transformers.PvtV2Config(num_labels=1000))
    hub_state = hub_model.state_dict()
    timm_keys = [key for key in timm_state if ".kv." not in key]
    hub_keys = [key for key in hub_state if ".key." not in key and ".value." not in key]
    for hub_key, timm_key in zip(hub_keys, timm_keys, strict=True):
        hub_state[hub_key].copy_(timm_state[timm_key])
        if ".query." in hub_key:
            key_and_value = timm_state[timm_key.replace(".q.", ".kv.")].chunk(2)
            for name, tensor in zip(("key", "value"), key_and_value, strict=True):
                hub_state[hub_key.replace("query", name)].copy_(tensor)
    hub_model.save_pretrained(tmp_path / "classifier")
    hub_model.pvt_v2.save_pretrained(tmp_path / "backbone")
    safetensors.torch.save_file(timm_state, tmp_path / "timm.safetensors")

    def convert_file(source):
        result = run_cli("convert", source, output_file, "--overwrite")
        assert "the backbone pvt_v2_b0" in result.out
        return safetensors.numpy.load_file(output_file)

    expected = convert_file(tmp_path / "timm.safetensors")
    head = {key: timm_state[key] for key in ("head.weight", "head.bias")}
    original = as_torch(get_backbone_layouts("pvt_v2_b0")[0].to_pytorch(expected)) | head
    assert_tensors_equal(timm.models.pvt_v2.checkpoint_filter_fn(original, None), timm_state)
    sources = (save_pth(original), tmp_path / "classifier/model.safetensors", tmp_path / "backbone/model.safetensors")
    for source in sources:
        assert_tensors_equal(convert_file(source), expected)


@pytest.mark.slow
def test_hub_name_and_converted_file_give_same_initial_weights(run_cli, backbone_file, output_file, monkeypatch):
    downloads = []

    def fake_download(repository, filename, revision):
        downloads.append((repository, filename))
        return backbone_file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake_download)
    assert run_cli("convert", "someone/pvt.in1k", output_file).code == 0
    from_hub = make_initial_weights(resolve_config(PRESET, {"backbone_weights": "a/b"}))
    from_file = make_initial_weights(resolve_config(PRESET, {"backbone_weights": str(output_file)}))
    assert downloads == [("someone/pvt.in1k", "model.safetensors"), ("a/b", "model.safetensors")]
    assert_tensors_equal(from_hub, from_file)
    expected = safetensors.numpy.load_file(backbone_file)["patch_embed.proj.bias"]
    assert np.array_equal(from_hub["backbone.stages.0.embed.conv.bias"], expected)


def test_failed_download_does_not_fall_back_to_random_weights(run_failing_cli, train_dataset, tmp_path, monkeypatch):
    def fail_download(repository, filename, revision):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    message = run_failing_cli(
        "train", "--config=msrnet_pvt_v2_b0", "--data", train_dataset, "--workdir", tmp_path / "run"
    )
    assert "timm/pvt_v2_b0.in1k" in message
    assert "no route" in message
    assert "--backbone-weights none" in message
    assert not (tmp_path / "run").exists()


def test_error_lists_missing_unexpected_and_misshapen_keys(run_failing_cli, checkpoint, save_pth, output_file):
    invalid = checkpoint | {"extra.weight": torch.zeros(1), "predictor.2.bias": torch.zeros(2)}
    del invalid["tra_4.conv.weight"]
    message = run_failing_cli("convert", save_pth(invalid), output_file, "--config", PRESET)
    assert "1 missing:\n  tra_4.conv.weight" in message
    assert "1 unexpected:\n  extra.weight" in message
    assert "predictor.2.bias has shape (2,), expected (1,)" in message
    assert not output_file.exists()


def test_wrong_variant_error_names_matching_variant(run_failing_cli, checkpoint, backbone_file, save_pth, output_file):
    message = run_failing_cli("convert", save_pth(checkpoint), output_file, "--config=msrnet_pvt_v2_b0")
    assert "matches a full checkpoint of msrnet_pvt_v2_nano" in message
    message = run_failing_cli("convert", backbone_file, output_file, "--config=msrnet_pvt_v2_b0")
    assert "matches a backbone-only checkpoint of pvt_v2_nano, in the timm" in message


def test_ambiguous_checkpoint_requires_config(run_failing_cli, checkpoint, save_pth, output_file):
    message = run_failing_cli("convert", save_pth(checkpoint), output_file)
    assert "--config" in message
    assert "same keys" in message
    assert "zoomnext_pvt_v2_nano" in message


def test_pickled_code_is_not_executed(run_failing_cli, save_pth, output_file, tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    assert "could run code" in run_failing_cli("convert", save_pth({"model": MkdirOnUnpickle()}), output_file)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("name", "byte_count"), [("truncated.pth", 5000), ("truncated.safetensors", 5000), ("empty.pth", 0)]
)
def test_error_names_corrupt_file(run_failing_cli, checkpoint, save_pth, tmp_path, output_file, name, byte_count):
    (tmp_path / name).write_bytes(save_pth(checkpoint).read_bytes()[:byte_count])
    assert name in run_failing_cli("convert", tmp_path / name, output_file)


def test_nan_weights_are_rejected(run_failing_cli, checkpoint, save_pth, output_file):
    file = save_pth(checkpoint | {"predictor.2.bias": torch.tensor([np.nan])})
    assert "NaN" in run_failing_cli("convert", file, output_file, "--config", PRESET)


def test_existing_output_is_not_overwritten(run_failing_cli, checkpoint, save_pth, output_file):
    output_file.write_text("existing")
    assert "--overwrite" in run_failing_cli("convert", save_pth(checkpoint), output_file, "--config", PRESET)
    assert output_file.read_text() == "existing"


@pytest.mark.slow
def test_authors_checkpoint_reproduces_recorded_metrics(run_cli, output_file, tmp_path):
    trained_directory = get_reference_path("reference/trained")
    dataset = get_reference_path("data/CAMO/Test")
    metrics_file = tmp_path / "scores.json"
    config_options = ["--config=msrnet_pvt_v2_b0", "--config.image_size=64"]
    run_cli("convert", trained_directory / "state_final.pth", output_file, *config_options)
    run_cli("evaluate", "--weights", output_file, "--data", dataset, "--protocol=release", "--json", metrics_file)
    actual = json.loads(metrics_file.read_text())["CAMO/Test"]
    expected = json.loads((trained_directory / "scores.json").read_text())
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-5)
