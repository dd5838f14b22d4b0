"""Plain data about this machine: packages, and the GPU libraries on its disk and in its processes."""
