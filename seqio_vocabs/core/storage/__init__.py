"""The one package that touches files, here or at a URL. Every failure is an `OSError`.

paths                 paths, and what is known of a file
files, versions       what the other packages call
systems               picks one of the file systems below for a path
folders, gfile        those with real folders: disks, fsspec's and TensorFlow's
buckets, gcs, s3      object stores
hub                   the hub's datasets
threads, ahead        requests that run side by side
"""

from seqio_vocabs.core.storage.files import *  # noqa: F403
from seqio_vocabs.core.storage.folders import hidden_beside, rename_folder  # noqa: F401
from seqio_vocabs.core.storage.hub import pinned  # noqa: F401
from seqio_vocabs.core.storage.paths import *  # noqa: F403
from seqio_vocabs.core.storage.systems import *  # noqa: F403
from seqio_vocabs.core.storage.threads import count_cores, side_by_side  # noqa: F401
from seqio_vocabs.core.storage.versions import *  # noqa: F403
