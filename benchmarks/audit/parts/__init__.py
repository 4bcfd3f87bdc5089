"""Each module here has a function `compare(checkouts)`, which yields `Comparison`s."""
