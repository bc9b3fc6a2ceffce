"""The error that a user can mend."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A setting, dataset or weights file that can't be used.

    The message names the thing, the cause and the way out.
    """


@contextmanager
def exiting_on_input_error() -> Iterator[None]:
    """Turn an InputError into its message and exit status 1."""
    try:
        yield
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
