"""Kill other processes when this one ends, even by SIGKILL. They cannot be relied on to notice, as they may hang."""

import subprocess
from collections.abc import Iterable

# It waits in a subshell, because an exiting Ray worker kills its direct children. A line of input calls it off.
_SCRIPT = 'exec 3<&0; (read -r line <&3 || kill -s KILL -- "$@") & wait'


class Reaper:
    """A shell that waits for its standard input to close, which happens however this process ends."""

    def __init__(self, targets: Iterable[int]) -> None:
        """`targets` are process ids. A negative one stands for a process group, as it does for `kill`."""
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "samebits-reaper", *map(str, targets)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def cancel(self) -> None:
        """Call it once they have ended, since their ids may then go to other processes."""
        self._shell.communicate(b"\n")
