"""What a check reports. A check only looks: it raises nothing and changes nothing."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from fulmen.strategies.common.errors import ConfigurationError
from fulmen.utilities import rank_zero_warn


class Finding(NamedTuple):
    level: Literal["error", "warning"]
    #: What is wrong.
    message: str
    #: What to do about it.
    remedy: str

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}"


def enforce(findings: Iterable[Finding]) -> None:
    """Warn of each warning, and raise at the first error."""
    for finding in findings:
        if finding.level == "error":
            raise ConfigurationError(str(finding))
        rank_zero_warn(str(finding))
