"""The public result classes, such as Diff, Trace and Profile, and their file format."""
