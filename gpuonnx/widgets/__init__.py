"""The explorer: one front end, shown as a notebook widget or written as an offline page."""
