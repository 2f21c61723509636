"""A progress bar that appears only once a job has proved long."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpframe.errors import unknown

_PATIENCE_SECONDS = 2.0


@contextlib.contextmanager
def progress_bar(setting: Any) -> Iterator[Callable[[str], None]]:
    """Gives a function to call at every step, with what is being worked on."""
    if not (isinstance(setting, bool) or setting == "auto"):
        raise unknown("progress", setting, ["auto", "True", "False"])
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    due = time.monotonic() + (0 if setting is True else _PATIENCE_SECONDS if setting and watched else float("inf"))
    bar, steps = None, 0

    def tick(stage: str) -> None:
        nonlocal bar, steps
        steps += 1
        if bar is not None:
            bar.set_postfix_str(stage, refresh=False)
            bar.update()
        elif time.monotonic() >= due:
            from tqdm import tqdm

            bar = tqdm(desc="Fitting", unit=" steps", initial=steps, postfix=stage, leave=setting is True)

    try:
        yield tick
    finally:
        if bar is not None:
            bar.close()
