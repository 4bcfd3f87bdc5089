"""The data planes of a real process. `routing.py` chooses among them."""
