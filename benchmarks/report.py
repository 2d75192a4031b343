"""Figures, their targets, and how both are printed and saved."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

RESULTS = Path(__file__).parent.parent / "build" / "benchmarks.json"


@dataclass(frozen=True)
class Row:
    label: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""

    @property
    def missed(self) -> bool:
        return (self.at_least is not None and self.value < self.at_least) or (
            self.at_most is not None and self.value > self.at_most
        )

    def markdown(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = ", ".join(
            f"{word} {self._with_unit(f'{bound:g}')}"
            for word, bound in bounds.items()
            if bound is not None
        )
        verdict = target and ("**missed**" if self.missed else "met")
        whole = abs(self.value) >= 100 or isinstance(self.value, int)
        figure = self._with_unit(f"{self.value:,.{0 if whole else 2}f}")
        return f"| {self.label} | {figure} | {target} | {verdict} | {self.note} |"

    def _with_unit(self, number: str) -> str:
        return f"{number}{'' if self.unit in ('x', '%') else ' '}{self.unit}"


def markdown_table(rows: Sequence[Row]) -> str:
    head = ["| work | measured | target | result | notes |", "| --- | ---: | --- | --- | --- |"]
    return "\n".join([*head, *(row.markdown() for row in rows)])


def load_results(path: Path) -> dict[str, list[Row]]:
    saved = json.loads(path.read_text())
    return {name: [Row(**row) for row in scenario["rows"]] for name, scenario in saved.items()}


def save_results(path: Path, scenario: str, rows: Sequence[Row], **circumstances: object) -> None:
    """Replace one scenario's results, and keep the others'."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    saved[scenario] = {**circumstances, "rows": [asdict(row) for row in rows]}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(saved, indent=1))
