"""What the commands share in talking to a terminal."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator, Sequence

from rp_jax.core.errors import InputError


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    """Ends the process with one line in place of a traceback, for what is not our fault."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may not hold a name or a label.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough. Python would try to flush again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (InputError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
    except MemoryError as error:
        sys.exit(f"error: out of memory: {error}")
    except RuntimeError as error:  # JAX's, which would be slow to import here
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.exit(
            f"error: {str(error).splitlines()[0]} Lower train.batch_size or the layers' sizes."
        )
    except KeyboardInterrupt:
        sys.exit(130)


def printable(text: str) -> str:
    r"""`text` with the bytes of a file name that are not UTF-8 spelled out, as in caf\xe9.svm."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """A table with its first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(line) for line in lines)
