"""The fast route: the common decoder layers on the CPU, in a few native calls each, once a probe has proved them."""
