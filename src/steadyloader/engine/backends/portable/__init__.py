"""The backend for Windows, macOS and any other system that is not Linux.

It is built of what they all have: multiprocessing's processes and pipes, torch's shared storages and
faulthandler. A worker runs the same code as on Linux. What differs is how it is watched: a crashed worker
cannot be kept and read, so its evidence is its exit code, its progress page and faulthandler's dump.
"""
