"""redis-cli on a terminal: hints while typing, help, and a reply."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios

terminal, device = pty.openpty()
fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
environment = {**os.environ, "TERM": "xterm", "REDISCLI_HISTFILE": os.devnull}
cli = subprocess.Popen(["redis-cli", "-p", sys.argv[1]], stdin=device, stdout=device, stderr=device, env=environment)


def type_and_see(keys, *expected):
    os.write(terminal, keys.encode())
    seen = b""
    for text in expected:
        while text.encode() not in seen:
            assert select.select([terminal], [], [], 30)[0], f"{text!r} never came after {keys!r}: {seen!r}"
            seen += os.read(terminal, 65536)
        seen = seen.split(text.encode(), 1)[1]


try:
    type_and_see("", "> ")
    type_and_see("zadd ", "key [NX|XX] [GT|LT] [CH] [INCR] score member [score member ...]")
    type_and_see("typed 1 a\r", "(integer) 1", "> ")
    type_and_see("help zunion\r", "[AGGREGATE SUM|MIN|MAX|COUNT]", "Lists the members of any of the sets.", "> ")
    type_and_see("zrange typed 0 -1\r", '1) "a"')
finally:
    cli.kill()
print("passed")
