"""The exceptions that are shown to users, and functions that format their messages."""

import errno
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches

MAX_EXCEPTION_LENGTH = 240  # characters of another library's message that are quoted


class InputError(Exception):
    """An invalid input or setting that the user can correct. The message names the file and the cause."""


class DamagedCacheError(InputError):
    """A cache file failed its checksum during a run and was deleted. The next run rebuilds it."""


class NotebookError(Exception):
    """A notebook failed with an exception other than `InputError`."""


def is_disk_full_error(message: str) -> bool:
    """Return whether `message` is that of an `OSError` for a full disk or an exceeded quota."""
    return message.startswith((f"[Errno {errno.ENOSPC}]", f"[Errno {errno.EDQUOT}]"))


def suggest_match(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the choice most similar to `word`, ignoring case.

    The result is a suffix for an error message. It is empty if no choice is similar.
    """
    choices_by_key = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(word.casefold(), choices_by_key, n=1)
    return f" Did you mean {choices_by_key[matches[0]]!r}?" if matches else ""


def format_exception(error: Exception) -> str:
    """Return the type and the truncated message of `error` on one line."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:MAX_EXCEPTION_LENGTH]}"


def format_list(items: Iterable[object], max_count: int = 8) -> str:
    """Return the first `max_count` items separated by commas, followed by the number of omitted ones."""
    texts = [str(item) for item in items]
    text = ", ".join(texts[:max_count])
    omitted_count = len(texts) - max_count
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def format_by_reason(reasons: Mapping[str, str]) -> list[str]:
    """Return one line per distinct reason, such as "a, b (reason)". `reasons` maps names to reasons."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names_by_reason.setdefault(reason, []).append(name)
    return [f"{format_list(names)} ({reason})" for reason, names in names_by_reason.items()]


def format_size(size_bytes: float) -> str:
    """Return `size_bytes` in decimal GB, or in MB if it is below 1 GB."""
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"


@contextmanager
def require_dependency(packages: str, feature_name: str) -> Iterator[None]:
    """Convert an `ImportError` in the block to an `InputError` with the command that installs `packages`.

    `packages` are pip's arguments. `feature_name` is the setting or feature that needs them.
    """
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{feature_name} needs a library that is missing ({error}). Run: pip install {packages}"
        ) from None
