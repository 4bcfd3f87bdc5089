"""The runtime inside one of the program's processes."""
