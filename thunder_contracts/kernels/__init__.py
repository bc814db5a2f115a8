"""Our own kernels. Each folder has a kernel's passes, what runs, and its contracts."""
