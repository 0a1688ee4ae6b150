"""A folder that behaves as gcsfuse does in a flat bucket: it renames no folders, and its inodes change.

`Imitated` patches this process. `Fuse` is a real file system, which needs /dev/fuse, libfuse 2 and fusepy.
"""

import errno
import os
import random
import subprocess
import sys
import time

from seqio_vocabs.core.storage import folders


def refuse_folder(path):
    if os.path.isdir(path) and os.listdir(path):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), path)


class Imitated:
    def __init__(self, folder, monkeypatch):
        self.folder, self._mounts, replace, info = folder, 0, os.replace, folders._info

        def rename(source, destination, **options):
            if os.path.abspath(source).startswith(str(folder)):
                refuse_folder(source)
            replace(source, destination, **options)

        def with_another_inode(path, found):
            file = info(path, found)
            return file._replace(version=(file.version[0], file.version[1] + self._mounts, file.version[2]))

        monkeypatch.setattr(os, "replace", rename)
        monkeypatch.setattr(os, "rename", rename)
        monkeypatch.setattr(folders, "_info", with_another_inode)

    def remount(self):
        self._mounts += 1

    def close(self):
        pass


class Fuse:
    def __init__(self, folder, monkeypatch):
        self.folder, self._backing = folder, f"{folder}.bucket"
        os.mkdir(self._backing)
        self._mount()

    def _mount(self):
        self._process = subprocess.Popen([sys.executable, __file__, self._backing, self.folder])
        while not os.path.ismount(self.folder):
            assert self._process.poll() is None
            time.sleep(0.02)

    def remount(self):
        self.close()
        self._mount()

    def close(self):
        """Files that are still open fail from here on."""
        subprocess.run(["umount", "--lazy", self.folder], check=True)
        self._process.kill()
        self._process.wait()


def serve(backing, folder):
    import fuse

    first_inode = random.randrange(1 << 40)

    class Bucket(fuse.Operations):
        use_ns = True

        def __call__(self, operation, path, *arguments):
            return super().__call__(operation, backing + path, *arguments)

        def getattr(self, path, handle=None):
            found = os.stat(path)
            times = dict.fromkeys(("st_atime", "st_mtime", "st_ctime"), found.st_mtime_ns)
            kept = {name: getattr(found, name) for name in ("st_mode", "st_size", "st_nlink")}
            return times | kept | {"st_ino": first_inode + found.st_ino}

        def readdir(self, path, handle):
            return [".", "..", *os.listdir(path)]

        def rename(self, path, destination):
            refuse_folder(path)
            os.rename(path, backing + destination)

        def create(self, path, mode):
            return os.open(path, os.O_RDWR | os.O_CREAT, mode)

        def read(self, path, size, offset, handle):
            return os.pread(handle, size, offset)

        def write(self, path, data, offset, handle):
            return os.pwrite(handle, data, offset)

        def truncate(self, path, size, handle=None):
            os.truncate(path, size)

        def release(self, path, handle):
            os.close(handle)

        def chmod(self, path, mode):
            pass

        open, mkdir, rmdir, unlink = os.open, os.mkdir, os.rmdir, os.unlink

    fuse.FUSE(Bucket(), folder, foreground=True, use_ino=True, hard_remove=False)


if __name__ == "__main__":
    serve(*sys.argv[1:])
