"""Speed, memory and parity, each beside a peer in the same run. docs/speed.md has the commands and the results."""

import os

os.environ.update(NO_GCE_CHECK="true", JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="3", HF_HUB_DISABLE_PROGRESS_BARS="1")
