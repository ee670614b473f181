"""The options of `load`, and the wording that its errors share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from geoattack.data.dataset import Kind

MAX_GB = 16.0
# Each split, and the words that files use for it.
SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}


class DataError(ValueError):
    """A data file is unreadable or ambiguous, and the message says why."""


@dataclass(frozen=True)
class Options:
    """See `load`."""

    split: str
    n_classes: int | None
    n_channels: int | None
    classes: Sequence[str] | None
    first_label: int | None
    x_key: str | None
    y_key: str | None
    groups_key: str | None
    labels: Path | None
    kind: Kind | None
    sample_axis: int | None
    channel_axis: int | None
    size: int | None
    pixel_max: float | None
    unit: str | None
    max_gb: float

    def __post_init__(self) -> None:
        for name, choices in (("split", tuple(SPLITS)), ("kind", get_args(Kind)), ("unit", ("V", "uV"))):
            if getattr(self, name) not in (*choices, None):
                raise DataError(f"{option(name)} must be one of {listed(choices)}, not {getattr(self, name)!r}")
        for name in ("n_classes", "n_channels", "size", "pixel_max", "max_gb"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise DataError(f"{option(name)} must be positive, not {getattr(self, name)}")
        if self.classes is not None and self.n_classes not in (None, len(self.classes)):
            raise DataError(
                f"{option('classes')} names {len(self.classes)} classes, but the model has {self.n_classes}"
            )

    def check_size(self, n_bytes: int) -> None:
        if n_bytes > self.max_gb * 1e9:
            raise DataError(
                f"uncompressed, the data takes at least {n_bytes / 1e9:.3g} GB, over the limit of {self.max_gb:g} GB; "
                f"raise it with {option('max_gb')}"
            )

    def refuse(self, *names: str, because: str) -> None:
        """An option that would have no effect is a mistake, not something to pass over."""
        for name in names:
            if getattr(self, name) is not None:
                raise DataError(f"{option(name)} does not apply to {because}")

    def pick_split(self, present: Iterable[str]) -> str:
        """The split asked for. Data that has no test split is tested on its validation split."""
        splits = set(present)
        chosen = "val" if self.split == "test" and "test" not in splits else self.split
        if chosen not in splits:
            raise DataError(f"it has no {self.split} split, only {listed(sorted(splits))}; set {option('split')}")
        return chosen


def split_named(word: str) -> str | None:
    return next((split for split, words in SPLITS.items() if word.lower() in words), None)


def option(name: str, value: object = None) -> str:
    """An option in both its spellings: `--x-key (x_key=)`."""
    flag = "--" + name.replace("_", "-")
    return f"{flag} ({name}=)" if value is None else f"{flag} {value} ({name}={value!r})"


def listed(items: Iterable[object], most: int = 12) -> str:
    shown = [repr(str(item)) if isinstance(item, str) else str(item) for item in items]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


@contextmanager
def parsing(what: str, extra: str | None = None) -> Iterator[None]:
    """Words a library's failure on a broken file. Between them, the parsers raise every type of exception."""
    try:
        yield
    except (DataError, PermissionError):
        raise
    except ModuleNotFoundError as error:
        if extra is None:
            raise
        raise DataError(f"reading {what} needs {error.name}, which comes with the extra geoattack[{extra}]") from error
    except Exception as error:
        raise DataError(f"it is truncated, damaged or not {what} ({type(error).__name__}: {error})") from error
