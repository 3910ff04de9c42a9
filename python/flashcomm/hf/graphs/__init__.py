"""`generate` with its decode step captured as a device graph. docs/graphs.md describes it."""
