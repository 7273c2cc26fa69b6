"""Transparent huge pages for glibc's `malloc`, which can be enabled only at process startup.

On a CPU, XLA allocates its temporary buffers from the operating system on every call. With 4 KB pages, the page faults
can take as long as the computation.
"""

import os
import sys

TUNABLES_VARIABLE = "GLIBC_TUNABLES"
HUGE_PAGES_TUNABLE = "glibc.malloc.hugetlb"


def restart_with_huge_pages() -> None:
    """Re-execute this process with huge pages on Linux, unless the user or an earlier call has set the tunable."""
    current_tunables = os.environ.get(TUNABLES_VARIABLE, "")
    if sys.platform == "linux" and HUGE_PAGES_TUNABLE not in current_tunables:
        tunables = ":".join(filter(None, [current_tunables, f"{HUGE_PAGES_TUNABLE}=1"]))
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {TUNABLES_VARIABLE: tunables})
