"""Turns results into the JSON that the front end shows."""
