"""What the attributes of the harder operators mean."""
