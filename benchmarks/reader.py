"""A process that reads a pickled deterministic dataset, as a worker of Grain or PyTorch does."""

import pickle
import sys
from pathlib import Path

from benchmarks import harness


def peak_gigabytes(path, batch_size):
    for _ in pickle.loads(Path(path).read_bytes()).batches(batch_size):
        pass
    assert "tensorflow" not in sys.modules
    return harness.gigabytes()
