"""A signal's handler runs inside a compiled loop, so Ctrl-C stops one."""

import subprocess
import sys

SOURCE = """
fn on_tensors(x: [d], n: size) -> [d]:
    for t in n:
        x = sin(x) + 1
    return x

fn on_numbers(x: [d], n: size) -> [d]:
    k = 1
    for t in n:
        k = (k * 5 + t) % 1009
    return x + k
"""
# The timer's signal gets Ctrl-C's handler. It counts the process's own work, so it ends inside the loop however busy the machine is.
CHILD = f"""
import signal, numpy, shapescript
module, x = shapescript.compile({SOURCE!r}), numpy.ones(100, "float32")
signal.signal(signal.SIGVTALRM, signal.default_int_handler)
for function in (module.on_tensors, module.on_numbers):
    before = function(x, 3)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        function(x, 10**15)
    except KeyboardInterrupt:
        print("stopped", (function(x, 3) == before).all())
"""


def test_ctrl_c_stops_a_loop_and_leaves_the_function_usable():
    done = subprocess.run([sys.executable, "-c", CHILD], capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == ["stopped True"] * 2, done.stderr
