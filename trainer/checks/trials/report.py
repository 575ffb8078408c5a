"""What `Trainer.check` returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fulmen.checks.findings import Finding

_MOST_NAMES = 6


@dataclass
class Report:
    """The same on every rank. `ok` is false if there is an error."""

    findings: list[Finding] = field(default_factory=list)
    #: The checks that found nothing, and those that could not be made, with the reason.
    passed: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "warning"]

    @property
    def ok(self) -> bool:
        return not self.errors

    def add(self, findings: Iterable[Finding], otherwise: str | None = None) -> None:
        """Without findings, `otherwise` is noted as passed."""
        found = list(findings)
        known = [str(finding).strip() for finding in self.findings]
        self.findings += [finding for finding in dict.fromkeys(found) if str(finding).strip() not in known]
        if otherwise is not None and not found:
            self.passed.append(otherwise)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = []
        for finding in (*self.errors, *self.warnings):
            lines.append(f"{finding.level}: {finding.message}")
            lines += [f"    {finding.remedy}"] if finding.remedy else []
        lines += [f"not checked: {text}" for text in self.not_checked]
        lines += [f"passed: {text}" for text in self.passed]
        summary = f"{counted(len(self.errors), 'error')}, {counted(len(self.warnings), 'warning')}"
        return "\n".join([*lines, f"Check {'passed' if self.ok else 'failed'}: {summary}."])


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(names: Iterable[str]) -> str:
    names = list(names)
    rest = len(names) - _MOST_NAMES
    return ", ".join(names) if rest <= 1 else f"{', '.join(names[:_MOST_NAMES])} and {rest} more"
