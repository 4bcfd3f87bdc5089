"""The C++ side of the `npu` device, and what is registered with torch beside it."""
