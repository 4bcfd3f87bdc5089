"""The facts of the op table, in one module for each kind of them."""
