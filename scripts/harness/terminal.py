"""A real terminal, through tmux."""

import contextlib
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .processes import until
from .tools import from_apt


@dataclass(frozen=True)
class Terminal:
    socket: Path

    def tmux(self, *words: str) -> str:
        return subprocess.check_output([from_apt("tmux", "tmux"), "-u", "-S", self.socket, *words], text=True)

    def run(self, command: str) -> None:
        self.tmux("new", "-d", "-x100", "-y30", f"{command}; echo ended with $?; cat")

    def press(self, *keys: str) -> None:
        self.tmux("send-keys", *keys)

    def resize(self, columns: int, rows: int) -> None:
        self.tmux("resize-window", f"-x{columns}", f"-y{rows}")

    def shows(self, *texts: str) -> None:
        try:
            until(" and ".join(texts), lambda: all(map(self.tmux("capture-pane", "-p").__contains__, texts)))
        except TimeoutError:
            print(self.tmux("capture-pane", "-p"))
            raise


@contextlib.contextmanager
def terminal(folder: Path) -> Iterator[Terminal]:
    """It has a tmux server of its own."""
    screen = Terminal(folder / "tmux")
    try:
        yield screen
    finally:
        if screen.socket.exists():
            screen.tmux("kill-server")
