"""`Session.decode`: the loop, one step of it, and the processes that judge steps side by side."""
