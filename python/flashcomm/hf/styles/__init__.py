"""The ways in which a block can be split. Each checks a block when it is made, and changes it only in `apply`."""
