"""Who closes a buffer: scopes and records."""
