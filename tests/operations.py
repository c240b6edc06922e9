"""The small call of every public operation, as test parameters."""

import pytest

from jax_fused._check.cases import OPERATIONS

CASES = {case.name: case for case in OPERATIONS}
every_operation = pytest.mark.parametrize("case", OPERATIONS, ids=lambda case: case.name)
