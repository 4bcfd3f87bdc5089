"""Tools that work from an event log."""
