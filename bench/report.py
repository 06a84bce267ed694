"""Figures and targets, as Markdown tables and a chart."""

import statistics
from dataclasses import dataclass, field


def medians(runs):
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


@dataclass
class Report:
    contenders: dict = field(default_factory=dict)  # name: {heading: figure}
    targets: list = field(default_factory=list)

    def add(self, contender, figures):
        self.contenders.setdefault(contender, {}).update(figures)

    def ratio(self, what, figure, reference, unit, *, at_least=None, at_most=None):
        ratio = figure / reference
        shown = f"{number(figure)} against {number(reference)} {unit}: {ratio:.2f} x"
        if at_least is not None:
            self.targets.append((what, f"at least {at_least:g} x", shown, ratio >= at_least))
        else:
            self.targets.append((what, f"at most {at_most:g} x", shown, ratio <= at_most))

    def limit(self, what, figure, at_most, unit):
        self.targets.append(
            (what, f"at most {at_most:g} {unit}", f"{number(figure)} {unit}", figure <= at_most)
        )

    def floor(self, what, figure, at_least, unit):
        self.targets.append(
            (what, f"at least {at_least:g} {unit}", f"{number(figure)} {unit}", figure >= at_least)
        )

    def markdown(self):
        headings = list(dict.fromkeys(heading for figures in self.contenders.values() for heading in figures))
        contenders = [
            [name, *(number(figures[heading]) if heading in figures else "" for heading in headings)]
            for name, figures in self.contenders.items()
        ]
        targets = [[*texts, "met" if met else "**missed**"] for *texts, met in self.targets]
        tables = ((["", *headings], contenders), (["", "Target", "Measured", ""], targets))
        return "\n\n".join(_table(headings, rows) for headings, rows in tables if rows)

    def chart(self, file, headings):
        from matplotlib import rcParams
        from matplotlib.figure import Figure

        rcParams["svg.fonttype"] = "none"
        names = list(self.contenders)
        figure = Figure(figsize=(2.8 * len(headings) + 2.6, 0.3 * len(names) + 0.9), layout="constrained")
        for axes, heading in zip(
            figure.subplots(1, len(headings), sharey=True, squeeze=False)[0], headings, strict=True
        ):
            values = [self.contenders[name].get(heading, 0) for name in names]
            bars = axes.barh(names, values, color=[_colour(name) for name in names])
            axes.bar_label(bars, [number(value) if value else "" for value in values], padding=3)
            axes.set(title=heading, xticks=[], xlim=(0, 1.3 * max(values)), ylim=(len(names) - 0.5, -0.5))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(file, metadata={"Creator": None, "Date": None})


def _colour(contender):
    """Blue for the relay and grey for the others, each darker with Kafka transactions."""
    if contender.startswith("relay"):
        return "#14497a" if "transactional" in contender else "#4a94d1"
    return "#5f6b74" if "exactly once" in contender else "#aab4bb"


def _table(headings, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [headings, ["---"] * len(headings), *rows])
