"""Print the relative error of a small PVTv2's gradients with both Pallas kernels, on a mesh of all devices."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from msrnet_jax.distributed import sharding
from msrnet_jax.measurement import compute_relative_error
from msrnet_jax.models.backbones.pvt_v2 import PVTv2, PVTv2Config
from msrnet_jax.ops.precision import Numerics


def compute_loss(model, views):
    norm = model.stages[0].norm
    token = norm(norm.scale[...] * np.arange(8, dtype=np.float32))  # An input without a batch axis.
    return sum(jnp.sin(x * token).sum() for (x,) in model.encode_views(views))


def compute_grads(numerics, model, views):
    with numerics.activate():
        return jax.grad(compute_loss)(model, views)


if __name__ == "__main__":
    mesh = sharding.make_mesh()
    model = PVTv2(PVTv2Config((2,), (8,), (2,), (1,), (2,)), rngs=nnx.Rngs(0))
    views = sharding.shard_batch([np.random.default_rng(0).random((2, x, x, 3), np.float32) for x in (8, 16)], mesh)
    actual, expected = (
        jax.jit(compute_grads, static_argnums=0)(numerics, model, views)
        for numerics in (Numerics(reference_switches=(), mesh=mesh.abstract_mesh), Numerics())
    )
    print(compute_relative_error(actual, expected))
