"""A log as one HTML page. `analysis/trace.py` shares the survey and the tracks."""
