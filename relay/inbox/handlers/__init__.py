"""What a sink does with a new event."""
