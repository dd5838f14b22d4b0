"""What a provider must and may implement."""
