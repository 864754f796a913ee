"""A stack starts at the program's own first frame, whatever started the program."""

import runpy

SCRIPT = """\
import threading
from meshkeeper._health.watching import stacks
stack = stacks.stack_of(threading.get_ident()).lines
"""


def test_the_frames_outside_a_launcher_are_left_out(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    stack = runpy.run_path(str(script), run_name="__main__")["stack"]
    assert stack[0].endswith("train.py:3 in <module>")
