"""All that the analysis knows about particular operators."""
