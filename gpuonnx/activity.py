"""What a provider is asked to look for in one node, and what it tells of it."""

from dataclasses import dataclass, field


@dataclass
class Activity:
    """Filled in as the node runs, so that it is kept when the node fails."""

    sanitize: bool = False
    shaders: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # what the sanitizer found, a sentence each
