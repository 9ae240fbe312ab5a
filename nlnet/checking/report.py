"""The counts as text, with a histogram of each split's labels."""

from collections.abc import Iterator, Mapping, Sequence

from nlnet.checking.census import SplitStats

_BAR_WIDTH = 30


def report_lines(censuses: Mapping[str, SplitStats], class_names: Sequence[str]) -> Iterator[str]:
    for split, census in censuses.items():
        yield f"{split}: {census.readable.sum():,} examples"
        yield from _histogram(census, class_names)
        yield ""
    if "val" not in censuses:
        yield "The validation split is empty, so a run cannot evaluate."
    if "train" in censuses:
        counts = zip(class_names, censuses["train"].examples, strict=True)
        if unseen := [name for name, count in counts if not count]:
            yield f"No training example shows the classes {', '.join(unseen)}."


def _histogram(census: SplitStats, class_names: Sequence[str]) -> Iterator[str]:
    has_masks = census.pixels.any()
    amounts = census.pixels if has_masks else census.examples
    names = [*class_names, "(ignored)"]
    examples = [*(f"{count:,}" for count in census.examples), ""]
    width, total, most = max(map(len, names)), max(amounts.sum(), 1), max(amounts.max(), 1)
    yield f"  {'class':<{width}}  {'examples':>9}  {'pixels' if has_masks else 'share':>7}"
    for name, count, amount in zip(names, examples, amounts, strict=False):
        bar = "#" * round(_BAR_WIDTH * amount / most)
        yield f"  {name:<{width}}  {count:>9}  {amount / total:>7.2%}  {bar}".rstrip()
