"""Open-set results on the terminal."""

from typing import Any

from beit_adapt.console import percent, say, show_table, with_interval

TITLES = {"adapted": "adapted", "source_only": "source only"}


def show_results(results: dict[str, Any]) -> None:
    entries = {title: results[name] for name, title in TITLES.items() if name in results}
    first = next(iter(entries.values()))
    header = [f"{figure}\n{title}" for title in entries for figure in ("ACC", "AUROC")]

    def row(name: str, figures: list[dict[str, Any]]) -> list[str]:
        cells = [with_interval(entry, figure) for entry in figures for figure in ("acc", "auroc")]
        return [name, *cells, percent(figures[0]["fpr95"])]

    rows = [row("all", list(entries.values()))]
    rows += [row(name, [entry["subsets"][name] for entry in entries.values()]) for name in first["subsets"]]
    title = (
        f"{first['images']:,} images, {first['unknown']:,} of them unknown; {results['known_classes']:,} known classes"
    )
    show_table(title, ["subset", *header, "FPR at\n95% TPR"], rows)
    say("Brackets hold 95% bootstrap intervals.")
    if first["auroc"] is None:
        say("AUROC is undefined, because it needs both known and unknown images.")
        return
    say(f"Scores from {first['threshold95']:.6g} up flag 95% of the unknown images.")
    if "scores" in results:
        titles = {results["score"]: f"{results['score']} (submitted)"}
        scores = [
            [titles.get(name, name), percent(figures["auroc"]), percent(figures["fpr95"])]
            for name, figures in results["scores"].items()
        ]
        show_table("\nUnknown scores of the source model", ["score", "AUROC", "FPR at 95% TPR"], scores)
