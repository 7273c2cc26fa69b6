"""Tests of the message about the image size, which a PyTorch file does not record."""

import torch


def test_assumed_image_size_is_reported(weights, run_cli, tmp_path):
    run_cli("convert", weights, tmp_path / "model.pth", "--force")
    torch.save(dict(torch.load(tmp_path / "model.pth")), tmp_path / "model.pth")  # A plain dict has no stored config.
    command = ["convert", tmp_path / "model.pth", tmp_path / "model.safetensors", "--overwrite"]
    command += ["--config=msrnet_pvt_v2_nano", "--config.model.width=8"]
    assert "Assuming 384" in run_cli(*command).err
    assert "Assuming" not in run_cli(*command, "--config.image_size=64").err
