"""Converts between float32 and float16, and finds the nodes that must stay in float32."""
