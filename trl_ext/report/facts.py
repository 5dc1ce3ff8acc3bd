"""What happened to each row of a split, as plain data."""

from dataclasses import dataclass, field

from trl_ext.report.counts import Counts


@dataclass
class Sample:
    """One example as runs of text, each "trained", "masked" or "cut" (beyond max_length).

    A run of the kind "weight" is no text of the example, but the weight of the run before it. One of the kind "image"
    stands for an image's tokens.
    """

    row: int
    place: str
    remark: str
    runs: list[tuple[str, str]]
    images: list[str] = field(default_factory=list)  # their files


@dataclass
class SplitFacts(Counts):
    """The counts of a split, and the figures that follow from them."""

    split: str = "train"
    scope: str = "all"  # or "stream" (the rows read so far), or "sample"
    max_length: int | None = None  # if the user set one
    context: int | None = None  # the model's, which is the limit otherwise
    pack_length: int | None = None
    packing: str | None = None
    packs: int | None = None
    distinct_tokens: int | None = None  # in packs that share prefixes, which `pack_length` then bounds
    steps_per_epoch: int | None = None
    failure: str | None = None
    # Never saved: `output_dir` may be pushed to the Hub, and samples contain the dataset's text.
    samples: list[Sample] = field(default_factory=list, compare=False, repr=False)

    def note(self, text: str) -> None:
        self.notes = (self + Counts(notes=[text])).notes

    @property
    def tokens_in_packs(self) -> int:
        """The tokens in packs, without those by which a long chat exceeds its pack."""
        return (self.distinct_tokens or self.tokens) - self.tokens_over_pack_length

    @property
    def unroll_multiple(self) -> float:
        """How many times as many tokens there are as without unrolling."""
        return self.tokens_rendered / (self.tokens_rendered - self.tokens_unrolled) if self.tokens_unrolled else 1.0

    @property
    def fill(self) -> float | None:
        return self.tokens_in_packs / (self.packs * self.pack_length) if self.packs and self.pack_length else None

    @property
    def packs_lower_bound(self) -> int | None:
        return -(-self.tokens_in_packs // self.pack_length) if self.packs and self.pack_length else None

    def length_keeping(self, percent: int) -> int:
        """Return the smallest `max_length` that keeps `percent` of the examples whole.

        >>> SplitFacts(lengths={10: 95, 50: 4, 900: 1}).length_keeping(99)
        50
        """
        missing = sum(self.lengths.values()) * percent
        for length, count in sorted(self.lengths.items()):
            missing -= count * 100
            if missing <= 0:
                return length
        return 0
