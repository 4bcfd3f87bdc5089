"""Event types, the structlog writer and the reader."""
