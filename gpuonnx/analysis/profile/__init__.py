"""Partitions, timelines and allocator simulations of a profiled run."""
