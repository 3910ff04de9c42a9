"""The measurements behind `flashcomm bench` and `flashcomm tune`. Everything here runs on all ranks of the world."""
