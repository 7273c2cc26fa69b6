"""Tests that the library objects which custom code can use keep their code digests.

A stored run does not resume if the digest of its custom code changes. That digest covers the class names and fields
of the library objects that the code refers to, so renaming one of them breaks existing runs.
"""

import pytest

from msrnet_jax.fingerprint import compute_code_digest
from msrnet_jax.models import ATDMNetOptions
from msrnet_jax.models.backbones import BACKBONES, Layout


@pytest.mark.parametrize(
    ("value", "expected_digest"),
    [
        pytest.param(BACKBONES, "05d3dc4e7737f736", id="BACKBONES"),
        pytest.param(Layout("custom", [("conv", "proj")]), "1ae9df60b7d57e96", id="Layout"),
        pytest.param(ATDMNetOptions(), "d1982c6e302b7bbd", id="ATDMNetOptions"),
    ],
)
def test_code_digest_matches_stored_runs(value, expected_digest):
    assert compute_code_digest(value) == expected_digest
