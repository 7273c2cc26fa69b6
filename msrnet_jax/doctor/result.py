"""The result of one doctor check."""

from typing import NamedTuple


class CheckResult(NamedTuple):
    """One entry of `checks` in the doctor's JSON report. The field names are its keys."""

    name: str
    passed: bool
    detail: str
    """What was observed, without a final period."""
    remedy: str
    """The setting or action that fixes a failure."""

    @classmethod
    def from_error(cls, name: str, error: float, tolerance: float, remedy: str) -> "CheckResult":
        """Return a result that passes if the relative `error` is at most `tolerance`. NaN fails."""
        return cls(name, bool(error <= tolerance), f"relative error {error:.1e}, tolerance {tolerance:.0e}", remedy)
