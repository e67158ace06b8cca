"""`make gpu-rehearsal` runs this folder by itself, since Triton's interpreter is on in the other tests' processes."""

import os

os.environ["TRITON_INTERPRET"] = "0"
