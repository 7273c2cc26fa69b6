"""An exception in the training callback."""

import pytest

import msrnet_jax
from helpers import SMALL_CONFIG, have_same_weights, read_log
from msrnet_jax.runs.checkpoints import list_checkpoint_steps


@pytest.mark.slow
@pytest.mark.parametrize("error_type", [ConnectionError, SystemExit])
def test_exception_in_callback_is_raised_after_checkpoint(error_type, train_dataset, small_run, tmp_path):
    called_steps = []

    def fail_at_step_2(step, metrics):
        called_steps.append(step)
        if step == 2:
            raise error_type("the tracker is down")

    with pytest.raises(error_type, match=r"(?s)the tracker is down.*Saved a checkpoint at step"):
        msrnet_jax.train(SMALL_CONFIG, train_dataset, tmp_path, callback=fail_at_step_2)
    assert called_steps == [1, 2]
    assert list_checkpoint_steps(tmp_path / "checkpoints")[-1] == len(read_log(tmp_path)) < len(read_log(small_run))
    msrnet_jax.train(SMALL_CONFIG, train_dataset, tmp_path)
    assert have_same_weights(tmp_path, small_run)
