"""A program that sets the sizes of a sandbox's tmpfs mounts, for a bubblewrap without --size.

It is run by `python -I -S`, with the arguments PID MOUNT BYTES [MOUNT BYTES]..., while the shim at
PID waits for its instructions. The shim can't do this itself: bubblewrap leaves it in a second user
namespace, which has no say over the mounts. So this joins the first, and then ends.
"""

import ctypes
import fcntl
import os
import sys

NS_GET_USERNS = 0xB701
MS_NOSUID, MS_NODEV, MS_REMOUNT = 2, 4, 32

libc = ctypes.CDLL(None, use_errno=True)


def check(step: str, status: int) -> None:
    if status < 0:
        sys.exit(f"{step}: {os.strerror(ctypes.get_errno())}")


def main(pid: str, *sizes: str) -> None:
    mounts = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
    for namespace in (fcntl.ioctl(mounts, NS_GET_USERNS), mounts):
        check("setns", libc.setns(namespace, 0))
    flags = ctypes.c_ulong(MS_REMOUNT | MS_NOSUID | MS_NODEV)
    for mount, size in zip(sizes[::2], sizes[1::2], strict=True):
        check(mount, libc.mount(None, os.fsencode(mount), None, flags, f"size={size}".encode()))


if __name__ == "__main__":
    main(*sys.argv[1:])
