"""The fast route: describes a model to the native decoder, and hands it each pass once a probe has proved it."""
