"""The fast route: the common decoder layers, in a few native calls each, once a probe has proved them."""
