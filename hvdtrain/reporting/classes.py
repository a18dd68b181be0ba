"""The tables of each class's scores and of the commonest confusions, for `evaluate` and the report."""

from collections.abc import Sequence

from hvdtrain.reporting.mistakes import Mistakes

Rows = list[list[str]]
MOST_CLASSES, MOST_CONFUSIONS = 30, 10


def scores(mistakes: Mistakes, classes: Sequence[str], most: int = MOST_CLASSES) -> Rows:
    """Return the table of all classes in order, or if there are too many, of those with the lowest recall."""
    rows, title = mistakes.by_class(len(classes)), "class"
    if len(rows) > most:
        rows = sorted(rows, key=lambda row: (2 if row.recall is None else row.recall, -row.examples))[:most]
        title = f"class (the {most} of {len(classes):,} with the lowest recall)"
    cells = (
        [classes[row.label], f"{row.examples:,}", _share(row.precision), _share(row.recall)] for row in rows
    )
    return [[title, "images", "precision", "recall"], *cells]


def confusions(mistakes: Mistakes, classes: Sequence[str]) -> Rows:
    """Return the table of the commonest confusions, or an empty list if there are none."""
    totals = [row.examples for row in mistakes.by_class(len(classes))]
    rows = [
        [classes[label], classes[predicted], f"{count:,}", _share(count / totals[label])]
        for label, predicted, count in mistakes.confusions()[:MOST_CONFUSIONS]
    ]
    return [["class", "taken for", "images", "of the class"], *rows] if rows else []


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"
