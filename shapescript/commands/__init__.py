"""The `ssc` and `shapescript` commands. They exit with 1 if the program is wrong, and with 2 if the call is.

A command imports what it needs when it runs, so that the quick ones start quickly.
"""

from shapescript.commands.compiling import ssc
from shapescript.commands.subcommands import shapescript

__all__ = ["shapescript", "ssc"]
