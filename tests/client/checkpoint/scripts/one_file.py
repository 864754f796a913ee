"""`python one_file.py FOLDER HOW` saves one file, and forms no process group."""

import os
import sys
import time
from pathlib import Path

import fsspec

folder, how = Path(sys.argv[1]), sys.argv[2]
files, path = fsspec.url_to_fs(f"meshkeeper://{folder}/run/state.pt")
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    assert files.cat(path) == b"state"
    while (folder / "run").is_file():
        time.sleep(0.05)
    sys.exit()
if os.environ["RANK"] == "0":
    with files.open(path, "wb") as file:
        file.write(b"state")
        (folder / "run").touch()  # Until a test removes this, storage can't take the file.
    (folder / "saved").touch()
if how == "wait":
    time.sleep(600)
