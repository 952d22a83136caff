"""What the emulator raises."""


class Fault(Exception):
    """The kernel did something that has no defined result on a GPU."""


class Race(Fault):
    """Two threads touched a byte, one of them to write it, and nothing put the two in order."""


class Misaligned(Fault):
    """An address is no multiple of the size of the access."""


class Deadlock(Fault):
    """Threads wait for something that nothing is left to do."""


class Unsupported(NotImplementedError):
    """The PTX may be right, but the emulator does not know it."""
