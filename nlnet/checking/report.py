"""The counts as text, with a histogram of each split's labels."""

from collections.abc import Iterator, Mapping, Sequence

from nlnet.checking.stats import SplitStats

_BAR_WIDTH = 30


def report_lines(splits: Mapping[str, SplitStats], class_names: Sequence[str]) -> Iterator[str]:
    for split, stats in splits.items():
        yield f"{split}: {stats.readable.sum():,} examples"
        yield from _histogram(stats, class_names)
        yield ""
    if "val" not in splits:
        yield "The validation split is empty, so a run cannot evaluate."
    if "train" in splits:
        counts = zip(class_names, splits["train"].examples, strict=True)
        if unseen := [name for name, count in counts if not count]:
            yield f"No training example shows the classes {', '.join(unseen)}."


def printable(text: str) -> str:
    """Escapes the bytes of file names that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _histogram(stats: SplitStats, class_names: Sequence[str]) -> Iterator[str]:
    has_masks = stats.pixels.any()
    amounts = stats.pixels if has_masks else stats.examples
    names = [*class_names, "(ignored)"]
    examples = [*(f"{count:,}" for count in stats.examples), ""]
    width, total, most = max(map(len, names)), max(amounts.sum(), 1), max(amounts.max(), 1)
    yield f"  {'class':<{width}}  {'examples':>9}  {'pixels' if has_masks else 'share':>7}"
    for name, count, amount in zip(names, examples, amounts, strict=False):
        bar = "#" * round(_BAR_WIDTH * amount / most)
        yield f"  {name:<{width}}  {count:>9}  {amount / total:>7.2%}  {bar}".rstrip()
