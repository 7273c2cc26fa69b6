"""The splits that `train` passes to the training loop. No model is compiled."""

from types import SimpleNamespace

import pytest

import msrnet_jax
from msrnet_jax.data.holdout import select_independent_images
from msrnet_jax.data.splits import Splits
from msrnet_jax.images.synthetic import write_scenes
from msrnet_jax.training.recipe import make_hyperparams


@pytest.fixture
def start_run(monkeypatch, tmp_path):
    """A function that calls `train` for fine-tuning, and returns the arguments of the training loop."""
    runs = []

    def record_run(config, splits, directory, callback):
        make_hyperparams(config, len(splits.training))
        directory.check_same_run(config, splits.build_manifest())
        runs.append(SimpleNamespace(config=config, splits=splits, directory=directory))

    def call_train(**options):
        msrnet_jax.train(data=tmp_path / "data", workdir=tmp_path / "run", init="camo_small", **options)
        return runs[-1]

    monkeypatch.setattr("msrnet_jax.training.api.run_training", record_run)
    monkeypatch.setattr("msrnet_jax.training.api._load_predictor", lambda config, directory: None)
    return call_train


@pytest.mark.parametrize(("pair_count", "expected_sizes"), [(1, [4, 0]), (3, [6, 0]), (4, [4, 0]), (5, [4, 1])])
def test_fine_tuning_accepts_few_pairs(pair_count, expected_sizes, start_run, tmp_path, caplog):
    caplog.set_level("INFO")
    write_scenes(tmp_path / "data", pair_count, seed=0, size=32)
    assert [len(split) for split in start_run().splits] == expected_sizes
    assert ("Held out 1 of 5 images" if pair_count == 5 else "No images are held out") in caplog.text


def test_fraction_that_holds_out_everything_is_rejected(start_run, tmp_path):
    write_scenes(tmp_path / "data", 1, seed=0, size=32)
    with pytest.raises(msrnet_jax.InputError, match="holds out all 1 pairs"):
        start_run(val_fraction=0.5)


def test_run_that_split_clips_resumes_with_its_stored_split(start_run, tmp_path):
    for index in range(3):
        write_scenes(tmp_path / f"data/clip{index}", 5, seed=index, size=32)
    for path in list(tmp_path.glob("data/*/*/scene_*")):
        path.rename(path.with_name(path.name.removeprefix("scene_")))
    run = start_run()
    examples = sorted([*run.splits.training, *run.splits.validation], key=lambda example: example.pair.name)
    held_out = select_independent_images(examples, 0.2, 0)
    stored = Splits(*([x for x in examples if (x.image_digest in held_out) == flag] for flag in (False, True)))
    assert stored != run.splits
    run.directory.write_metadata(run.config, stored.build_manifest(), ["cpu"])
    run.directory.log_file.write_text('{"step": 1, "train": {}}\n')
    assert start_run().splits == stored
    with pytest.raises(msrnet_jax.InputError, match="different settings or data"):
        start_run(val_fraction=0.6)


@pytest.mark.parametrize("options", [{"val_fraction": "0.2"}, {"callback": "print"}, {"allow_unpaired": "no"}])
def test_argument_of_wrong_type_is_named(options, start_run):
    ((name, value),) = options.items()
    with pytest.raises(msrnet_jax.InputError, match=f"{name} must .* {value!r}"):
        start_run(**options)
